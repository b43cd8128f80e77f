#include <fmt/format.h>

#include <optional>
#include <set>
#include <string>
#include <utility>

#include "server/api/openai/openai.h"
#include "server/api/openai/output_format.h"

namespace kvkeep::openai {
namespace {

constexpr int32_t kDefaultCompletionTokens = 16;
constexpr int64_t kMaxTopLogprobs = 20;
constexpr size_t kMaxPrompts = 256;
constexpr size_t kMaxChoices = 1024;

// Other servers' words for `reasoning_effort`. They change nothing unless the model reasons.
const std::vector<UnsupportedField> kReasoningSwitches = {
    {"enable_thinking", {}},
    {"reasoning", {"{}"}},
    {"think", {}},
    {"thinking", {}},
};

const std::vector<UnsupportedField> kOnlyForChat = {
    {"chat_template_kwargs", {"{}"}},
    {"continue_final_message", {"false"}},
    {"messages", {"[]"}},
    {"reasoning_effort", {}},
    {"tool_choice", {R"("none")", R"("auto")"}},
    {"thinking_token_budget", {"-1"}},
    {"tools", {"[]"}},
    {"top_logprobs", {"0"}},
};

std::string ReadRole(const Field& field) {
  std::string role = field.Required().String().value_or("");
  if (role == "developer") return "system";  // OpenAI's newer name, which few templates know.
  if (role == "function") {
    field.Reject("is not supported as 'function'; use 'tool'", ErrorCode::kUnsupported);
  } else if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    field.Reject("must be system, developer, user, assistant or tool");
  }
  return role;
}

ChatMessage ReadMessage(const Field& field, Media media) {
  ChatMessage message{.role = ReadRole(field.Required()["role"])};
  for (const char* key : {"function_call", "audio"}) {
    if (field[key].present() && !field[key].Equals("[]")) {
      field[key].Reject("is not supported", ErrorCode::kUnsupported);
    }
  }
  if (message.role != "assistant") field["content"].Required();
  message.content = ReadText(field["content"], message.role == "tool" ? Media::kNoted : media);
  message.name = field["name"].String();
  message.reasoning = field["reasoning_content"].String();
  if (!message.reasoning && field["reasoning"].is_string()) {
    message.reasoning = field["reasoning"].String();
  }
  message.tool_call_id = field["tool_call_id"].String();
  const Field calls = field["tool_calls"];
  for (const Field& call : calls.Items(kMaxTools)) {
    if (message.role != "assistant") calls.Reject("can only be an assistant's");
    const Field function = call["function"];
    message.tool_calls.push_back(
        {.id = call["id"].String().value_or(""),
         .name = function.Required()["name"].Required().String().value_or(""),
         .arguments = ReadArguments(function["arguments"])});
  }
  return message;
}

// The template gets a tool as it was sent. Only `cache_control` goes, since clients move it about.
Json ReadTool(const Field& tool, std::set<std::string>& names) {
  if (tool["type"].Required().String() != "function") {
    tool["type"].Reject("must be \"function\"", ErrorCode::kUnsupported);
  }
  const Field function = tool["function"];
  ReadToolName(function.Required()["name"], names);
  function["description"].String();
  function["parameters"].Object();
  if (!tool.status()) return {};
  Json copy = *tool.json();
  copy.erase("cache_control");
  return copy;
}

void ReadReasoningEffort(const Field& field, const ChatDialect& dialect, Json& variables) {
  const std::optional<std::string> effort = field.String(32);
  if (!effort) return;
  if (!dialect.takes_effort) {
    if (effort == "none" && !dialect.reasons) return;
    field.Reject("is not supported by the chat template", ErrorCode::kUnsupported);
  }
  variables["reasoning_effort"] = *effort;
  variables["enable_thinking"] = effort != "none";
}

void ReadChat(const Field& body, const ChatDialect& dialect, ApiRequest& request) {
  // A template writes BOS itself, where the model wants one.
  request.add_special_tokens = body["add_special_tokens"].Bool().value_or(false);
  Chat chat;
  const bool continues = body["continue_final_message"].Bool().value_or(false);
  const bool new_turn = body["add_generation_prompt"].Bool().value_or(!continues);
  if (continues && new_turn) {
    body["continue_final_message"].Reject("cannot be true together with 'add_generation_prompt'");
  }
  chat.variables["add_generation_prompt"] = new_turn;
  chat.continues_last_message = continues;
  if (continues) chat.variables[kContinueVariable] = true;
  ReadReasoningEffort(body["reasoning_effort"], dialect, chat.variables);
  const std::vector<Field> messages = ListMessages(body);
  for (const Field& message : messages) {
    // OpenAI takes no image in a result, so clients put it in a user's message after that.
    const bool is_question = &message == &messages.back() &&
                             (chat.messages.empty() || chat.messages.back().role != "tool");
    chat.messages.push_back(ReadMessage(message, is_question ? Media::kRefused : Media::kNoted));
  }
  std::set<std::string> names;
  for (const Field& tool : ListTools(body)) chat.tools.push_back(ReadTool(tool, names));
  ReadTemplateVariables(body, chat.variables);
  request.input = std::move(chat);
}

// The prompt still lists every tool, so its prefix stays cached.
void ReadAllowedTools(const Field& allowed, ReplyDemand& demand) {
  const auto all = std::exchange(demand.tools, {});
  for (const Field& tool : allowed["tools"].Required().Items(kMaxTools)) {
    const Field name = tool["function"]["name"];
    const auto found = all.find(name.Required().String().value_or(""));
    if (found == all.end()) return name.Reject("is not the name of one of 'tools'");
    demand.tools.insert(*found);
  }
  if (demand.tools.empty()) allowed["tools"].Reject("must not be empty");
  demand.only_these_tools = true;
  ReadCallMode(allowed["mode"], demand);
}

// ReadChat has checked the tools. One with no parameters takes an empty object.
ReplyDemand ReadDemand(const Field& body) {
  ReplyDemand demand = ReadOutputFormat(body);
  demand.single_call = !body["parallel_tool_calls"].Bool().value_or(true);
  for (const Field& tool : body["tools"].Items(kMaxTools)) {
    const Field function = tool["function"];
    JsonSchema& parameters = demand.tools[function["name"].String().value_or("")];
    parameters = ReadSchema(function["parameters"], function["strict"].Bool().value_or(false));
    if (parameters.schema == nullptr) parameters.schema = &kNoParameters;
  }
  const Field choice = body["tool_choice"];
  if (!choice.is_object()) {
    ReadCallMode(choice, demand);
  } else if (choice["type"].Required().String() == "allowed_tools") {
    ReadAllowedTools(choice["allowed_tools"], demand);
  } else {
    ForceTool(choice["function"]["name"], demand);
  }
  if (demand.calls == ReplyDemand::Calls::kRequired && body["structured_outputs"].present()) {
    body["structured_outputs"].Reject("cannot be met if 'tool_choice' requires a call");
  }
  return demand;
}

std::optional<int32_t> ReadTopLogprobs(const Field& body) {
  const auto top =
      static_cast<int32_t>(body["top_logprobs"].Integer(0, kMaxTopLogprobs).value_or(0));
  if (body["logprobs"].Bool().value_or(false)) return top;
  if (top > 0) body["top_logprobs"].Reject("needs 'logprobs' to be true");
  return std::nullopt;
}

void ReadEcho(const Field& body, ApiRequest& request) {
  request.options.echo = body["echo"].Bool().value_or(false);
  request.options.prompt_logprobs = body["prompt_logprobs"].Integer(0, kMaxTopLogprobs);
  if (request.options.prompt_logprobs && request.delivery.stream) {
    body["prompt_logprobs"].Reject("is not supported with 'stream'", ErrorCode::kUnsupported);
  }
}

void CheckBeams(const Field& body, const GenerationOptions& options, const ReplyDemand& demand) {
  if (!options.beams || !demand.NeedsGrammar()) return;
  body["use_beam_search"].Reject(
      "is not supported with 'response_format', strict tools, or a 'tool_choice' other than "
      "\"auto\"",
      ErrorCode::kUnsupported);
}

// `prompt` is a text or a list of token ids, or a list of those.
std::vector<Field> SplitBatch(const Field& prompt) {
  const bool batch = prompt.is_array() && prompt.ArraySize() > 0 &&
                     (prompt[0].is_string() || prompt[0].is_array());
  return batch ? prompt.Items(kMaxPrompts) : std::vector{prompt};
}

Status ReadBatch(const Field& body, const PromptBuilder& prompts, ApiRequest& request) {
  RejectFields(body, kOnlyForChat);
  request.add_special_tokens = body["add_special_tokens"].Bool().value_or(true);
  std::vector<TextOrTokens> batch;
  for (const Field& prompt : SplitBatch(body["prompt"])) {
    if (prompt.is_string()) {
      batch.emplace_back(*prompt.String());
      continue;
    }
    if (!prompt.Required().is_array()) prompt.Reject("must be a string or an array of token ids");
    if (!body.status()) break;
    // Before they are read, since a list can have millions.
    if (const Status fits = prompts.CheckLength(static_cast<int64_t>(prompt.ArraySize())); !fits) {
      return Fail(fits.error().code, fits.error().message, "prompt");
    }
    batch.emplace_back(ReadTokens(prompt, prompts.vocabulary()));
  }
  request.input = std::move(batch);
  return body.status();
}

}  // namespace

const std::vector<UnsupportedField> kOwnFields = {
    {"add_generation_prompt", {"true"}},
    {"add_special_tokens", {"false"}},
    {"logprobs", {"false"}},
    {"parallel_tool_calls", {"true"}},
    {"reasoning_effort", {}},
    {"top_logprobs", {"0"}},
    {"continue_final_message", {"false"}},
    {"echo", {"false"}},
    {"prompt_logprobs", {}},
    {"structured_outputs", {}},
};

Result<ApiRequest> ParseChat(const Field& body, const ServedModel& model,
                             const PromptBuilder& prompts) {
  const ChatDialect& dialect = prompts.chat().dialect();
  if (dialect.reasons || dialect.takes_effort) RejectFields(body, kReasoningSwitches);
  ApiRequest request = ReadSharedFields(body, /*default_max_tokens=*/INT32_MAX,
                                        model.engine.options().max_num_seqs, model.defaults);
  request.options.sampling.top_logprobs = ReadTopLogprobs(body);
  ReadTokenRules(body, model.vocabulary, request.options);
  ReadChat(body, dialect, request);
  GenerationOptions& options = request.options;
  CheckBeams(body, options, std::get<Chat>(request.input).demand = ReadDemand(body));
  ReadEcho(body, request);
  if (options.echo && !options.prompt_logprobs && !request.delivery.stream) {
    options.prompt_logprobs = options.sampling.top_logprobs;
  }
  return body.status().map([&] { return std::move(request); });
}

Result<ApiRequest> ParseCompletion(const Field& body, const ServedModel& model,
                                   const PromptBuilder& prompts) {
  ApiRequest request = ReadSharedFields(body, kDefaultCompletionTokens,
                                        model.engine.options().max_num_seqs, model.defaults);
  ReadTokenRules(body, model.vocabulary, request.options);
  if (!body["logprobs"].Equals("false")) {
    request.options.sampling.top_logprobs = body["logprobs"].Integer(0, kMaxTopLogprobs);
  }
  CheckBeams(body, request.options, request.demand = ReadOutputFormat(body));
  ReadEcho(body, request);
  if (request.options.echo) request.options.echo_logprobs = request.options.sampling.top_logprobs;
  if (Status read = ReadBatch(body, prompts, request); !read) return Fail(read.error());
  const size_t num_prompts = std::get<std::vector<TextOrTokens>>(request.input).size();
  if (num_prompts * request.options.replies_per_prompt > kMaxChoices) {
    body["n"].Reject(
        fmt::format("times the number of prompts is over the limit of {}", kMaxChoices));
  }
  return body.status().map([&] { return std::move(request); });
}

Status ParseInput(const Field& body, const PromptBuilder& prompts, ApiRequest& request) {
  if (!body["messages"].present()) return ReadBatch(body, prompts, request);
  ReadChat(body, prompts.chat().dialect(), request);
  return body.status();
}

void MapTexts(const Field& body, PromptMap& map) {
  for (const Field& prompt : SplitBatch(body["prompt"])) map.AddText(prompt, std::nullopt);
  for (const Field& tool : body["tools"].Items(kMaxTools)) {
    map.AddTool(tool, tool["function"]["name"], std::nullopt);
  }
  map.Rewind();
  const Field messages = body["messages"];
  for (size_t i = 0; i < messages.ArraySize(); ++i) {
    const Field content = messages[i]["content"];
    map.AddText(messages[i]["reasoning_content"], i);
    map.AddText(content, i);
    for (size_t part = 0; content.is_array() && part < content.ArraySize(); ++part) {
      map.AddText(content[part]["text"], i);
    }
    for (const Field& call : messages[i]["tool_calls"].Items(kMaxTools)) {
      map.AddTool(call, call["function"]["name"], i);
    }
  }
}

}  // namespace kvkeep::openai
