#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "server/api/anthropic/anthropic.h"
#include "server/api/anthropic/anthropic_tools.h"
#include "server/generation/prompt.h"

namespace kvkeep::anthropic {
namespace {

constexpr size_t kMaxContentBlocks = 16384;

// What the `cache_control` marks ask for, taken together.
struct CacheMarks {
  std::chrono::minutes time{0};  // The longest. 0 if there are none.
  size_t messages = 0;           // How many of the template's they cover.
};

// `messages` counts those up to and with the marked one.
void ReadCacheMark(const Field& marked, size_t messages, CacheMarks& marks) {
  const Field control = marked["cache_control"];
  if (!control.present()) return;
  if (control["type"].String() != "ephemeral") control["type"].Reject("must be \"ephemeral\"");
  const std::string ttl = control["ttl"].String().value_or("5m");
  if (ttl != "5m" && ttl != "1h") control["ttl"].Reject("must be 5m or 1h");
  marks.time = std::max(marks.time, std::chrono::minutes(ttl == "1h" ? 60 : 5));
  marks.messages = std::max(marks.messages, messages);
}

void ReadCacheMarksIn(const Field& content, size_t messages, CacheMarks& marks) {
  if (!content.is_array()) return;
  for (const Field& block : content.Items(kMaxContentBlocks)) {
    ReadCacheMark(block, messages, marks);
    ReadCacheMarksIn(block["content"], messages, marks);
  }
}

bool IsMarked(const Field& block) { return block["cache_control"].present(); }

// In place, since a message may have thousands of blocks.
void AddLine(std::optional<std::string>& text, std::string_view line) {
  (text ? * text += '\n' : text.emplace()) += line;
}

// The text of one message, from its blocks, and where the marked ones end.
class BlockText {
 public:
  void Add(const Field& block, std::string_view line) {
    AddLine(text_, line);
    if (text_ && IsMarked(block)) marked_ends_.push_back(text_->size());
  }

  bool has_blocks() const { return text_.has_value(); }

  // For the chat's next message.
  std::string Take(Chat& chat) {
    std::string text = std::move(text_).value_or("");
    for (const size_t end : marked_ends_) {
      chat.breakpoints.push_back({chat.messages.size(), text.size() - end});
    }
    return text;
  }

 private:
  std::optional<std::string> text_;
  std::vector<size_t> marked_ends_;
};

// A document of plain text, and what a search found, need no eyes.
std::string ReadBlock(const Field& block, Media media) {
  const std::optional<std::string> type = block["type"].String();
  std::optional<std::string> text;
  if (type == "search_result") {
    for (const char* key : {"title", "source"}) AddLine(text, block[key].String().value_or(""));
    AddLine(text, ReadText(block["content"], media));
  } else if (type == "document") {
    const Field source = block["source"];
    if (source["type"].String() == "text") text = source["data"].Required().String();
    if (source["type"].String() == "content") text = ReadText(source["content"], media);
  }
  return text ? std::move(*text) : ReadPart(block, media);
}

std::string ReadSystem(const Field& system, Chat& chat) {
  if (!system.is_array()) return ReadText(system);
  BlockText text;
  for (const Field& block : system.Items(kMaxContentBlocks)) {
    text.Add(block, ReadPart(block, Media::kRefused));
  }
  return text.Take(chat);
}

void AddToolResult(const Field& result, ToolList& tools, Chat& chat) {
  const Field content = result["content"];
  BlockText text;
  if (!content.is_array()) text.Add(result, ReadText(content));
  for (size_t i = 0; content.is_array() && i < content.ArraySize(kMaxContentBlocks); ++i) {
    const Field block = content[i];
    text.Add(block, block["type"].String() == "tool_reference" ? tools.Load(block["tool_name"])
                                                               : ReadBlock(block, Media::kNoted));
  }
  // Templates have no mark for a result that is an error, so it is said in words.
  const std::string prefix = result["is_error"].Bool().value_or(false) ? "Error: " : "";
  ChatMessage message{.role = "tool",
                      .content = prefix + text.Take(chat),
                      .tool_call_id = result["tool_use_id"].Required().String()};
  if (content.is_array() && IsMarked(result)) {
    chat.breakpoints.push_back({.message = chat.messages.size()});
  }
  chat.messages.push_back(std::move(message));
}

ChatMessage::ToolCall ReadToolUse(const Field& block) {
  ChatMessage::ToolCall call{.id = block["id"].Required().String().value_or(""),
                             .name = block["name"].Required().String().value_or("")};
  if (const Json* input = block["input"].Required().Object()) call.arguments = *input;
  return call;
}

// Each tool result is a message of its own, ahead of the text that came with it.
void AddTurn(const Field& turn, bool is_last, ToolList& tools, Chat& chat) {
  std::vector<ChatMessage>& messages = chat.messages;
  const std::string role = turn["role"].Required().String().value_or("");
  if (role != "user" && role != "assistant" && role != "system") {
    turn["role"].Reject("must be user, assistant or system");
  }
  const Field content = turn["content"];
  if (!content.Required().is_array()) {
    return messages.push_back({.role = role, .content = ReadText(content)});
  }
  ChatMessage message{.role = role};
  BlockText text;
  const size_t messages_before = messages.size();
  for (const Field& block : content.Items(kMaxContentBlocks)) {
    const std::optional<std::string> type = block["type"].Required().String();
    if (type == "text" || type == "search_result" || MediaNote(type.value_or(""))) {
      // An agent that has read a PDF sends it beside the result.
      const bool is_question = is_last && (messages.empty() || messages.back().role != "tool");
      text.Add(block, ReadBlock(block, is_question ? Media::kRefused : Media::kNoted));
    } else if (type == "thinking" && role == "assistant") {
      AddLine(message.reasoning, block["thinking"].Required().String().value_or(""));
    } else if (type == "tool_use" && role == "assistant") {
      message.tool_calls.push_back(ReadToolUse(block));
      if (IsMarked(block)) chat.breakpoints.push_back({messages.size() + 1, SIZE_MAX});
    } else if (type == "tool_result" && role == "user") {
      AddToolResult(block, tools, chat);
    } else if (type != "redacted_thinking") {
      block["type"].Reject(
          "must be text, a user's tool_result, or an assistant's thinking or tool_use",
          ErrorCode::kUnsupported);
    }
  }
  if (!text.has_blocks() && messages.size() > messages_before) return;
  message.content = text.Take(chat);
  messages.push_back(std::move(message));
}

// As with Anthropic, a model thinks only if it is asked to.
bool ReadThinking(const Field& thinking) {
  if (!thinking.present()) return false;
  const std::optional<std::string> type = thinking["type"].Required().String();
  if (type == "enabled" || type == "adaptive") return true;
  if (type != "disabled") thinking["type"].Reject("must be enabled, adaptive or disabled");
  return false;
}

// Only ever a hint, since agents send it unasked. Templates that read one know none above "high".
void ReadEffort(const Field& field, Json& variables) {
  if (!field.is_string()) return;
  std::string effort = field.String().value_or("");
  if (effort == "xhigh" || effort == "max") effort = "high";
  if (effort != "low" && effort != "medium" && effort != "high") return;
  variables["reasoning_effort"] = effort;
  variables[kEffortHintVariable] = effort;
}

// A last turn that is the assistant's is no message, but the start of the reply.
void TakePrefill(const Field& body, Chat& chat) {
  if (!body.status() || chat.messages.back().role != "assistant") return;
  ChatMessage& last = chat.messages.back();
  if (chat.messages.size() == 1 || !last.tool_calls.empty() || last.reasoning) {
    return body["messages"].Reject(
        "may end with the assistant's turn only if that follows another, and is all text");
  }
  chat.prefill = std::move(last.content);
  chat.messages.pop_back();
}

Chat ReadChat(const Field& body, CacheMarks& marks) {
  for (const char* key : {"container", "mcp_servers"}) {
    if (body[key].present() && !body[key].Equals("[]")) {
      body[key].Reject("is not supported", ErrorCode::kUnsupported);
    }
  }
  Chat chat;
  std::vector<ChatMessage>& messages = chat.messages;
  if (std::string system = ReadSystem(body["system"], chat); !system.empty()) {
    messages.push_back({.role = "system", .content = std::move(system)});
  }
  ReadCacheMarksIn(body["system"], messages.size(), marks);

  chat.variables = {{"add_generation_prompt", true},
                    {"enable_thinking", ReadThinking(body["thinking"])}};
  ReadEffort(body["output_config"]["effort"], chat.variables);
  ToolList tools(ListTools(body));
  chat.tools = tools.TakeDefinitions();
  for (const Field& tool : tools.listed()) {
    ReadCacheMark(tool, messages.size(), marks);  // Templates put tools after the system's text.
    // Some put them ahead of it, though.
    if (IsMarked(tool)) chat.breakpoints.push_back({0, SIZE_MAX});
  }
  const std::vector<Field> turns = ListMessages(body);
  for (const Field& turn : turns) {
    AddTurn(turn, /*is_last=*/&turn == &turns.back(), tools, chat);
    ReadCacheMarksIn(turn["content"], messages.size(), marks);
  }
  ReadCacheMark(body, messages.size(), marks);
  ReadTemplateVariables(body, chat.variables);
  TakePrefill(body, chat);
  return chat;
}

// ReadChat has checked the tools.
ReplyDemand ReadDemand(const Field& body) {
  using enum ReplyDemand::Calls;
  const Field choice = body["tool_choice"];
  ReplyDemand demand{.single_call = choice["disable_parallel_tool_use"].Bool().value_or(false)};
  for (const Field& format : {body["output_format"], body["output_config"]["format"]}) {
    if (!format.present()) continue;
    if (format["type"].String().value_or("json_schema") != "json_schema") {
      format["type"].Reject("must be \"json_schema\"");
    }
    demand.json = ReadSchema(format["schema"].Required(), /*strict=*/true);
  }
  for (const Field& tool : body["tools"].Items(kMaxTools)) {
    demand.tools[tool["name"].String().value_or("")] =
        ReadSchema(tool["input_schema"], tool["strict"].Bool().value_or(false));
  }
  const std::string type = choice["type"].String().value_or("auto");
  if (type == "tool") {
    ForceTool(choice["name"], demand);
  } else if (type == "any") {
    if (demand.tools.empty()) choice.Reject("needs 'tools'");
    demand.calls = kRequired;
  } else if (type == "auto") {
    demand.calls = demand.tools.empty() ? kNone : kAllowed;
  } else if (type != "none") {
    choice["type"].Reject("must be auto, any, tool or none");
  }
  return demand;
}

// A string or blocks, which a tool's result has in turn.
void MapContent(const Field& content, std::optional<int32_t> message, PromptMap& map) {
  map.AddText(content, message);
  for (size_t i = 0; content.is_array() && i < content.ArraySize(); ++i) {
    const Field block = content[i];
    for (const char* key : {"thinking", "text", "content"}) MapContent(block[key], message, map);
    map.AddTool(block, block["name"], message);
  }
}

}  // namespace

const std::vector<UnsupportedField> kOwnFields = {
    {"output_config", {"{}"}},
    {"output_format", {}},
    {"stop_sequences", {"[]"}},
    {"system", {R"("")"}},
};

Result<ApiRequest> ParseMessages(const Field& body, const ServedModel& model,
                                 const PromptBuilder& /*prompts*/) {
  const bool warms = body["max_tokens"].Required().Equals("0");
  for (const char* key : {"n", "use_beam_search", "stop", "response_format"}) {
    if (body[key].present()) body[key].Reject("is not part of this API", ErrorCode::kUnsupported);
  }
  ApiRequest request =
      ReadSharedFields(body, warms ? 0 : INT32_MAX, /*max_beams=*/1, model.defaults);
  if (warms) request.options.max_tokens = 0;  // Whatever other limit it has.
  if (warms && request.delivery.stream) body["stream"].Reject("needs 'max_tokens' above 0");
  request.options.stop_strings = ReadStopStrings(body["stop_sequences"]);
  ReadTokenRules(body, model.vocabulary, request.options);
  CacheMarks marks;
  Chat chat = ReadChat(body, marks);
  chat.demand = ReadDemand(body);
  if (marks.time.count() > 0) {
    request.delivery.retention.time = marks.time;
    chat.retained_messages = marks.messages;
  }
  request.input = std::move(chat);
  return body.status().map([&] { return std::move(request); });
}

// Other APIs' clients put `cache_control` in parts too, so it tells only in a chat with nothing
// else.
bool Recognises(const Field& body) {
  for (const char* key : {"system", "thinking", "stop_sequences", "output_config"}) {
    if (body[key].present()) return true;
  }
  const Field tools = body["tools"];
  if (tools.ArraySize() > 0) return tools[size_t{0}]["input_schema"].present();
  bool marked = body["cache_control"].present();
  for (const Field& message : ListMessages(body)) {
    const std::optional<std::string> role = message["role"].String();
    if ((role != "user" && role != "assistant") || message["tool_calls"].present()) return false;
    const Field content = message["content"];
    for (size_t i = 0; content.is_array() && i < content.ArraySize(); ++i) {
      const std::string type = content[i]["type"].String().value_or("");
      if (type.starts_with("tool_") || type.ends_with("thinking")) return true;
      marked = marked || IsMarked(content[i]);
    }
  }
  return marked;
}

Status ParseInput(const Field& body, const PromptBuilder& /*prompts*/, ApiRequest& request) {
  CacheMarks marks;
  request.input = ReadChat(body, marks);
  CacheRetention& retention = request.delivery.retention;
  if (marks.time > retention.time) retention.time = marks.time;
  return body.status();
}

void MapTexts(const Field& body, PromptMap& map) {
  const ToolList tools(body["tools"].Items(kMaxTools));
  for (const Field& tool : tools.listed()) {
    map.AddTool(tool, tool["name"], std::nullopt);
  }
  map.Rewind();
  MapContent(body["system"], std::nullopt, map);
  const Field messages = body["messages"];
  for (size_t i = 0; i < messages.ArraySize(); ++i) MapContent(messages[i]["content"], i, map);
}

Status ServeCountTokens(const ServedModel& model, const Call& call, const Field& body) {
  const PromptBuilder prompts = PromptsFor(model, call, body);
  ApiRequest request;
  return ParseInput(body, prompts, request)
      .and_then([&] { return TokenizePrompt(std::move(request), prompts); })
      .map([&](const std::vector<Token>& tokens) {
        call.responder.Send(JsonResponse({{"input_tokens", tokens.size()}}));
      });
}

}  // namespace kvkeep::anthropic
