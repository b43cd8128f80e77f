#include "server/api/responses/items.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <optional>
#include <utility>

#include "lib/base/units.h"
#include "server/api/responses/tools.h"
#include "server/generation/response_store.h"
#include "server/http/http_server.h"

namespace kvkeep::responses {
namespace {

// What a request draws from the store is held to what it could have sent.
const size_t kMaxRecalledBytes = HttpLimits().max_body_bytes;

// Text parts are joined with line breaks, as in the other APIs.
std::string ReadParts(const Field& content, Media media) {
  if (!content.present() || content.is_string()) return content.String().value_or("");
  if (!content.is_array()) content.Reject("must be a string or an array of parts");
  std::string text;
  for (size_t i = 0, size = content.ArraySize(); i < size && content.status(); ++i) {
    const Field part = content[i];
    const std::string type = part["type"].Required().String().value_or("");
    if (i > 0) text += '\n';
    if (type == "text" || type.ends_with("_text")) {
      text += part["text"].Required().String().value_or("");
    } else if (type == "refusal") {
      text += part["refusal"].Required().String().value_or("");
    } else if (const auto note = MediaNote(type); note && media == Media::kNoted) {
      text += *note;
    } else {
      part["type"].Reject("must be \"input_text\" or \"output_text\"; the model reads only text",
                          ErrorCode::kUnsupported);
    }
  }
  return text;
}

Json ReadMessageItem(const Field& item, bool is_last) {
  const std::string role = item["role"].Required().String().value_or("");
  if (role != "user" && role != "assistant" && role != "system" && role != "developer") {
    item["role"].Reject("must be user, assistant, system or developer");
  }
  if (role != "assistant") item["content"].Required();
  return MessageItem(role, ReadParts(item["content"], is_last ? Media::kRefused : Media::kNoted));
}

// Null if it has no text, as one from a server that encrypts it.
Json ReadReasoningItem(const Field& item) {
  std::string text = ReadParts(item["content"], Media::kRefused);
  if (text.empty()) text = ReadParts(item["summary"], Media::kRefused);
  return text.empty() ? Json() : ReasoningItem(std::move(text));
}

Json ReadCallItem(const Field& item, const std::string& type) {
  Json call = {{"type", type}};
  for (const char* key : {"call_id", "name", type == "function_call" ? "arguments" : "input"}) {
    call[key] = item[key].Required().String().value_or("");
  }
  if (const auto group = item["namespace"].String()) call["namespace"] = *group;
  return call;
}

Json ReadReference(const Field& field, const FindStored& find, size_t& recalled_bytes) {
  const std::string id = field.Required().String(256).value_or("");
  const size_t begin = std::min(id.find('_'), id.size());
  const auto stored = find ? find("resp" + id.substr(begin, id.rfind('_') - begin)) : nullptr;
  if (stored != nullptr) recalled_bytes += stored->output.size();
  if (recalled_bytes > kMaxRecalledBytes) {
    field.Reject(fmt::format("takes the responses that are referred to over the limit of {}",
                             FormatByteSize(kMaxRecalledBytes)));
  } else if (stored != nullptr) {
    for (Json& item : Json::parse(stored->output)) {
      if (item["id"] == id) return std::move(item);
    }
  }
  field.Reject("is not the id of an item in the output of a stored response");
  return {};
}

const std::string& StringAt(const Json& object, const char* key) {
  return object.at(key).get_ref<const std::string&>();
}

const std::string& TextOf(const Json& item) { return StringAt(item.at("content").at(0), "text"); }

ChatMessage::ToolCall CallOf(const Json& item) {
  return {.id = StringAt(item, "call_id"),
          .name = FunctionName(item.value("namespace", ""), StringAt(item, "name")),
          .arguments = item.contains("input") ? Json{{kCustomParameter, item.at("input")}}
                                              : ReadArguments(Field(item)["arguments"])};
}

}  // namespace

Json TextPart(std::string_view type, std::string text) {
  Json part = {{"type", type}, {"text", std::move(text)}};
  if (type == "output_text") part["annotations"] = Json::array();
  return part;
}

Json MessageItem(std::string_view role, std::string text) {
  Json item = {{"type", "message"}, {"role", role}};
  item["content"].push_back(
      TextPart(role == "assistant" ? "output_text" : "input_text", std::move(text)));
  return item;
}

Json ReasoningItem(std::string text) {
  Json item = {{"type", "reasoning"}, {"summary", Json::array()}};
  item["content"].push_back(TextPart("reasoning_text", std::move(text)));
  return item;
}

std::string ItemId(std::string_view prefix, std::string_view response_id, size_t index) {
  return fmt::format("{}{}_{}", prefix, response_id.substr(response_id.find('_')), index);
}

std::vector<Json> ReadItems(const Field& input, const FindStored& find) {
  std::vector<Json> items;
  if (input.is_string()) {
    items.push_back(MessageItem("user", input.String().value_or("")));
    return items;
  }
  if (input.present() && !input.is_array()) input.Reject("must be a string or an array of items");
  size_t recalled_bytes = 0;
  for (size_t i = 0, size = input.ArraySize(kMaxItems); i < size && input.status(); ++i) {
    const Field field = input[i];
    const bool has_only_id = field.Required()["id"].present() && !field["role"].present();
    const std::string type =
        field["type"].String().value_or(has_only_id ? "item_reference" : "message");
    Json item;
    if (type == "message") {
      item = ReadMessageItem(field, /*is_last=*/i + 1 == size);
    } else if (type == "reasoning") {
      item = ReadReasoningItem(field);
    } else if (type == "function_call" || type == "custom_tool_call") {
      item = ReadCallItem(field, type);
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      item = {{"type", type},
              {"call_id", field["call_id"].Required().String().value_or("")},
              {"output", ReadParts(field["output"].Required(), Media::kNoted)}};
    } else if (type == "item_reference") {
      item = ReadReference(field["id"], find, recalled_bytes);
    } else if (type != "web_search_call") {  // Another server's, whose results it did not show.
      field["type"].Reject(
          "must be message, reasoning, item_reference, or the call or the output of a function or "
          "a custom tool",
          ErrorCode::kUnsupported);
    }
    if (!item.is_null()) items.push_back(std::move(item));
  }
  return items;
}

Result<std::vector<Json>> ReadHistory(std::string id, const FindStored& find) {
  constexpr const char* kField = "previous_response_id";
  std::vector<Json> items;  // The last first.
  for (size_t bytes = 0, turns = 0; !id.empty(); ++turns) {
    const auto stored = find ? find(id) : nullptr;
    if (stored == nullptr) {
      return Fail(ErrorCode::kInvalidArgument,
                  fmt::format("The conversation needs the response {:?}, which is not stored.", id),
                  kField);
    }
    bytes += stored->input.size() + stored->output.size();
    if (bytes > kMaxRecalledBytes || std::max(items.size(), turns) > kMaxItems) {
      return Fail(ErrorCode::kContextLengthExceeded,
                  fmt::format("The stored conversation is over the limit of {} items or {}.",
                              kMaxItems, FormatByteSize(kMaxRecalledBytes)),
                  kField);
    }
    for (const std::string* text : {&stored->output, &stored->input}) {
      Json turn = Json::parse(*text);
      std::move(turn.rbegin(), turn.rend(), std::back_inserter(items));
    }
    id = stored->previous_id;
  }
  std::ranges::reverse(items);
  return items;
}

void AddMessages(const std::vector<Json>& items, std::vector<ChatMessage>& messages) {
  // The assistant's last message if `continues` says so, and otherwise a new one.
  const auto reply = [&](auto continues) -> ChatMessage& {
    if (messages.empty() || messages.back().role != "assistant" || !continues(messages.back())) {
      messages.push_back({.role = "assistant"});
    }
    return messages.back();
  };
  for (const Json& item : items) {
    const std::string& type = StringAt(item, "type");
    if (type == "reasoning") {
      ChatMessage& message = reply(
          [](const ChatMessage& last) { return last.content.empty() && last.tool_calls.empty(); });
      if (!message.reasoning) {
        message.reasoning = TextOf(item);
      } else {
        message.reasoning->append("\n").append(TextOf(item));
      }
    } else if (type.ends_with("_call")) {
      reply([](const ChatMessage&) { return true; }).tool_calls.push_back(CallOf(item));
    } else if (type.ends_with("_output")) {
      messages.push_back({.role = "tool",
                          .content = StringAt(item, "output"),
                          .tool_call_id = StringAt(item, "call_id")});
    } else if (const std::string& role = StringAt(item, "role"); role != "assistant") {
      messages.push_back({.role = role == "user" ? "user" : "system", .content = TextOf(item)});
    } else {
      reply([](const ChatMessage& last) {
        return (last.reasoning && last.content.empty()) || !last.tool_calls.empty();
      }).content += TextOf(item);
    }
  }
}

}  // namespace kvkeep::responses
