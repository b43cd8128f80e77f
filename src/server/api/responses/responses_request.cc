#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/api/generate.h"
#include "server/api/render.h"
#include "server/api/responses/items.h"
#include "server/api/responses/response_format.h"
#include "server/api/responses/responses.h"
#include "server/generation/prompt.h"

namespace kvkeep::responses {
namespace {

constexpr size_t kMaxLabelBytes = 512;
constexpr size_t kMaxMetadataKeys = 16;
constexpr size_t kMaxIncludes = 64;
// The engine's thread copies a head into several events, and not all of it costs prompt tokens.
constexpr size_t kMaxHeadBytes = size_t{1} << 20;

const std::vector<UnsupportedField> kUnsupportedHere = {
    {"background", {"false"}},
    {"context_management", {"[]"}},
    {"conversation", {}},
    {"moderation", {}},
    {"prompt", {}},
    {"truncation", {R"("disabled")"}},
    // Those of chat completions.
    {"messages", {}},
    {"n", {"1"}},
    {"response_format", {}},
    {"use_beam_search", {"false"}},
};

void RejectWhatIsNotHonoured(const Field& body) {
  RejectFields(body, kUnsupportedHere);
  if (const Field prewarm = body["prompt_cache_options"]["prewarm"]; prewarm.Bool() == true) {
    prewarm.Reject("is not supported; send the body to /v1/cache/warm", ErrorCode::kUnsupported);
  }
  // The others are of images and hosted tools, or ask for reasoning, which is always there.
  for (const Field& extra : body["include"].Items(kMaxIncludes)) {
    if (extra.String() == "message.output_text.logprobs") {
      extra.Reject("is not supported; chat completions have log-probabilities",
                   ErrorCode::kUnsupported);
    }
  }
}

// A body's chat, and what its response needs of the reading.
struct Conversation {
  Chat chat;
  std::vector<Json> own_items;
  Tools tools;
};

Result<Conversation> ReadConversation(const Field& body, const FindStored& find) {
  RejectWhatIsNotHonoured(body);
  Conversation read{.own_items = ReadItems(body["input"], find), .tools = ReadTools(body)};
  Chat& chat = read.chat;
  chat.tools = std::move(read.tools.functions);
  chat.variables["add_generation_prompt"] = true;
  // Only ever a hint, since agents send it unasked.
  if (const std::optional<std::string> effort = body["reasoning"]["effort"].String(32)) {
    chat.variables["reasoning_effort"] = *effort;
    chat.variables[kEffortHintVariable] = *effort;
    chat.variables["enable_thinking"] = effort != "none";
  }
  ReadTemplateVariables(body, chat.variables);
  if (std::string text = body["instructions"].String().value_or(""); !text.empty()) {
    chat.messages.push_back({.role = "system", .content = std::move(text)});
  }
  std::string previous_id = body["previous_response_id"].String(kMaxLabelBytes).value_or("");
  return body.status()
      .and_then([&] { return ReadHistory(std::move(previous_id), find); })
      .and_then([&](const std::vector<Json>& history) {
        AddMessages(history, chat.messages);
        AddMessages(read.own_items, chat.messages);
        if (chat.messages.empty()) body["input"].Required().Reject("must not be empty");
        return body.status();
      })
      .map([&] { return std::move(read); });
}

Json ReadMetadata(const Field& field) {
  const Json* metadata = field.Object(kMaxMetadataKeys);
  if (metadata == nullptr) return Json::object();
  for (const auto& [key, value] : metadata->items()) {
    if (key.size() > kMaxLabelBytes) {
      field.Reject("has a key that is too long");
    } else {
      field[key].String(4 * kMaxLabelBytes);  // OpenAI counts characters.
    }
  }
  return *metadata;
}

// A response repeats its request's settings.
std::string HeadOf(const ServedModel& model, const Field& body, const ResponsePlan& plan,
                   const Tools& tools) {
  const auto sent = [](const Field& field, const Json& fallback = nullptr) {
    return field.present() ? *field.json() : fallback;
  };
  Json head = {{"id", plan.id},
               {"object", "response"},
               {"created_at", std::time(nullptr)},
               {"model", model.name},
               {"store", plan.origin.has_value()},
               {"background", false},
               {"truncation", "disabled"},
               {"metadata", ReadMetadata(body["metadata"])},
               {"parallel_tool_calls", sent(body["parallel_tool_calls"], true)},
               {"reasoning", {{"effort", sent(body["reasoning"]["effort"])}, {"summary", nullptr}}},
               {"text", {{"format", sent(body["text"]["format"], {{"type", "text"}})}}},
               {"tool_choice", sent(body["tool_choice"], "auto")}};
  for (const char* key :
       {"previous_response_id", "prompt_cache_key", "safety_identifier", "user"}) {
    head[key] = OrNull(body[key].String(kMaxLabelBytes));
  }
  for (const char* key : {"max_output_tokens", "temperature", "top_p", "instructions"}) {
    head[key] = sent(body[key]);
  }
  head["tools"] = tools.offered;
  return ToText(head);
}

// The store gives the items ids of its own, since pages of a list need them to be unique.
std::string InputToStore(std::vector<Json> items, const std::string& response_id) {
  for (size_t i = 0; i < items.size(); ++i) {
    items[i]["id"] = ItemId("in", response_id, i);
    items[i]["status"] = "completed";
  }
  return ToText(Json(std::move(items)));
}

ApiRequest ReadAllButInput(const Field& body, const ServedModel& model) {
  ApiRequest request = ReadSharedFields(body, INT32_MAX, /*max_beams=*/1, model.defaults);
  if (const auto limit = body["max_output_tokens"].Integer(1, INT64_MAX)) {
    request.options.max_tokens = std::min<int64_t>(*limit, INT32_MAX);
  }
  ReadTokenRules(body, model.vocabulary, request.options);
  return request;
}

// What makes the prompt knows a chat's texts as its `messages`.
Error InOwnWords(Error error) {
  if (error.field == "messages") error.field = "input";
  return error;
}

}  // namespace

const std::vector<UnsupportedField> kOwnFields = {
    {"instructions", {}},
    {"max_output_tokens", {}},
    {"previous_response_id", {}},
    {"text", {"{}"}},
};

// Two refusals have a form of their own. It sends those and still fails, so that they are logged:
// once an answer is complete, no other is sent.
Status ServeCreate(const ServedModel& model, const Call& call, const Field& body) {
  const auto plan = std::make_shared<ResponsePlan>(ResponsePlan{.id = RandomId("resp_")});
  // The epoch is read before the history, so that none of an erased one is stored again.
  if (body["store"].Bool().value_or(true) && model.response_store != nullptr) {
    plan->origin = {call.tenant.name, model.engine.RecheckErasureEpoch(call.tenant.name),
                    call.request.received_at};
  }
  const PromptBuilder prompts = PromptsFor(model, call, body);
  ApiRequest request = ReadAllButInput(body, model);
  const bool streams = request.delivery.stream;

  Result<Conversation> read = ReadConversation(body, StoredFor(model, call));
  if (!read && body.status() && read.error().code == ErrorCode::kInvalidArgument) {
    call.responder.Send(ErrorResponse(400, read.error().message, read.error().field,
                                      "previous_response_not_found"));
  }
  if (!read) return Fail(read.error());
  read->chat.demand = ReadDemand(body, read->tools);
  request.input = std::move(read->chat);
  plan->head = HeadOf(model, body, *plan, read->tools);
  plan->tools = std::move(read->tools.by_function);
  plan->previous_id = body["previous_response_id"].String().value_or("");
  if (!body.status()) return body.status();
  if (plan->head.size() > kMaxHeadBytes) {
    return Fail(ErrorCode::kInvalidArgument,
                "The settings that a response repeats, such as 'instructions', 'tools', "
                "'tool_choice' and 'text.format', are together over the limit of 1 MiB.");
  }

  if (plan->origin) plan->input = InputToStore(std::move(read->own_items), plan->id);
  const auto make_format = [&](const ServedModel& served, const TokenizedRequest& submitted) {
    return ResponseFormat(served, submitted, plan);
  };
  Status status =
      Generate(model, call, prompts, std::move(request), make_format).map_error(InOwnWords);
  if (!status && streams && status.error().code == ErrorCode::kContextLengthExceeded) {
    // Codex compacts its history for this event, and not for a status.
    call.responder.BeginEvents();
    call.responder.Relay(OverflowEvents(*plan, status.error()));
    call.responder.EndEvents();
  }
  return status;
}

Status ServeRender(const ServedModel& model, const Call& call, const Field& body) {
  const PromptBuilder prompts = PromptsFor(model, call, body);
  ApiRequest request = ReadAllButInput(body, model);
  Result<Conversation> read = ReadConversation(body, StoredFor(model, call));
  if (!read) return Fail(read.error());
  read->chat.demand = ReadDemand(body, read->tools);
  request.input = std::move(read->chat);
  if (!body.status()) return body.status();
  return Render(model, call, prompts, std::move(request), "resp_").map_error(InOwnWords);
}

Status ServeCountTokens(const ServedModel& model, const Call& call, const Field& body) {
  const PromptBuilder prompts = PromptsFor(model, call, body);
  ApiRequest request;
  return ParseInput(body, StoredFor(model, call), request)
      .and_then([&] { return TokenizePrompt(std::move(request), prompts); })
      .map_error(InOwnWords)
      .map([&](const std::vector<Token>& tokens) {
        call.responder.Send(
            JsonResponse({{"object", "response.input_tokens"}, {"input_tokens", tokens.size()}}));
      });
}

bool Recognises(const Field& body) {
  if (body["messages"].present() || body["prompt"].present()) return false;
  return body["input"].present() || body["instructions"].present() ||
         body["previous_response_id"].present();
}

Status ParseInput(const Field& body, const FindStored& find, ApiRequest& request) {
  return ReadConversation(body, find).map([&](Conversation read) {
    request.input = std::move(read.chat);
  });
}

void MapTexts(const Field& body, PromptMap& map) {
  for (const Field& tool : body["tools"].Items(kMaxTools)) {
    map.AddTool(tool, tool["name"], std::nullopt);
  }
  map.Rewind();
  map.AddText(body["instructions"], std::nullopt);
  const Field input = body["input"];
  map.AddText(input, 0);
  for (size_t i = 0; input.is_array() && i < input.ArraySize(); ++i) {
    for (const Field& content : {input[i]["content"], input[i]["output"]}) {
      map.AddText(content, i);
      for (size_t part = 0; content.is_array() && part < content.ArraySize(); ++part) {
        map.AddText(content[part]["text"], i);
      }
    }
    if (input[i]["call_id"].present()) map.AddTool(input[i], input[i]["name"], i);
  }
}

}  // namespace kvkeep::responses
