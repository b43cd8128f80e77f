#include "server/chat/chat_dialect.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

// Llama's templates pass over an assistant's text beside a call, so it gets a message of its own.
Json TextApartFromCalls(const Json& messages) {
  Json parted = Json::array();
  for (Json message : messages) {
    if (message.contains("tool_calls") &&
        !Trim(message["content"].get_ref<const std::string&>()).empty()) {
      parted.push_back({{"role", "assistant"}, {"content", std::exchange(message["content"], "")}});
    }
    parted.push_back(std::move(message));
  }
  return parted;
}

void AppendParagraph(Json& message, const Json& other) {
  auto& text = message["content"].get_ref<std::string&>();
  const auto& more = other["content"].get_ref<const std::string&>();
  if (!text.empty() && !more.empty()) text += "\n\n";
  text += more;
}

// Joins the system messages that lead. A later one joins the user's turn before it, or else begins
// the next, so a chat that grows keeps its prefix.
Json OneSystemMessage(const Json& messages) {
  Json joined = Json::array();
  bool awaits_user = false;
  for (const Json& message : messages) {
    const bool is_system = message["role"] == "system";
    if (joined.empty() || (!is_system && !(awaits_user && message["role"] == "user"))) {
      joined.push_back(message);
      awaits_user = false;
    } else if (joined.back()["role"] == "system" || joined.back()["role"] == "user") {
      AppendParagraph(joined.back(), message);
      awaits_user = awaits_user && is_system;
    } else {
      joined.push_back({{"role", "user"}, {"content", message["content"]}});
      awaits_user = true;
    }
  }
  return joined;
}

// Mistral's templates put the system's text at the start of the user's last turn, but only if that
// ends the chat. This puts it there whatever follows.
Json NoSystemMessage(const Json& messages) {
  if (messages.front()["role"] != "system") return messages;
  Json moved = messages;
  moved.front()["role"] = "user";
  for (size_t i = moved.size() - 1; i > 0; --i) {
    if (moved[i]["role"] != "user") continue;
    AppendParagraph(moved.front(), moved[i]);
    moved[i]["content"] = std::move(moved.front()["content"]);
    moved.erase(0);
    break;
  }
  return moved;
}

// Calls end a turn, so nothing is joined to a message that has some.
Json OneMessageForATurn(const Json& messages) {
  Json joined = Json::array();
  for (const Json& message : messages) {
    if (joined.empty() || joined.back()["role"] != message["role"] || message["role"] == "tool" ||
        joined.back().contains("tool_calls")) {
      joined.push_back(message);
      continue;
    }
    AppendParagraph(joined.back(), message);
    for (const auto& [key, value] : message.items()) {
      if (!joined.back().contains(key)) joined.back()[key] = value;
    }
  }
  return joined;
}

// A history that was shortened may begin with the assistant. And Mistral's templates let the user
// speak after a result only once the assistant has.
Json WithEmptyTurns(const Json& messages) {
  Json filled = Json::array();
  for (const Json& message : messages) {
    const bool is_first = filled.empty() || (filled.size() == 1 && filled[0]["role"] == "system");
    if (is_first && message["role"] == "assistant") {
      filled.push_back({{"role", "user"}, {"content", ""}});
    } else if (!is_first && message["role"] == "user" && filled.back()["role"] == "tool") {
      filled.push_back({{"role", "assistant"}, {"content", ""}});
    }
    filled.push_back(message);
  }
  return filled;
}

// Gemma 2's template knows no such role.
Json SystemAsUser(const Json& messages) {
  Json renamed = messages;
  if (renamed.front()["role"] == "system") renamed.front()["role"] = "user";
  return OneMessageForATurn(renamed);
}

struct Rewrite {
  std::string_view dropped;  // As python/kvkeep/_jobs/chat_probes.py names it.
  Json (*apply)(const Json& messages);
};

constexpr std::array kRewrites = {Rewrite{"a system message", OneSystemMessage},
                                  Rewrite{"a system message", NoSystemMessage},
                                  Rewrite{"an assistant's call", OneCallAtATime},
                                  Rewrite{"text beside a call", TextApartFromCalls}};

}  // namespace

ChatDialect ChatDialect::Of(std::string_view template_source) {
  const auto has = [&](std::string_view text) {
    return template_source.find(text) != std::string_view::npos;
  };
  ChatDialect dialect{.gaps = {.tools = !has("tools"), .calls = !has("tool_calls")},
                      .takes_effort = has("reasoning_effort") || has("enable_thinking")};
  const auto detects = [&](const auto* format) { return format->Detect(template_source); };
  dialect.tool_format = *std::ranges::find_if(ToolFormats(), detects);
  const auto reasoning = std::ranges::find_if(ReasoningFormats(), detects);
  dialect.reasons = reasoning != ReasoningFormats().end();
  if (dialect.reasons) dialect.reasoning_format = *reasoning;
  return dialect;
}

// The template is then trusted to show all of a chat, and the caller tests that.
void ChatDialect::SetToolFormat(const ToolFormat& format) {
  if (tool_format->name() == format.name()) return;
  tool_format = &format;
  gaps = {};
  if (&format != &HarmonyFormat()) return;
  reasoning_format = &HarmonyChannels();
  reasons = true;
}

ReplySyntax::Reasoning ChatDialect::ReasoningAfter(std::string_view prompt) const {
  return reasons ? reasoning_format->After(prompt) : ReplySyntax::Reasoning::kNone;
}

std::optional<Json> ChatDialect::Prepare(const Json& variables) const {
  const auto is_plain = [](const Json& message) {
    return message["role"] != "tool" && !message.contains("tool_calls") &&
           !message.contains("reasoning_content");
  };
  if (!variables.contains("tools") && std::ranges::all_of(variables["messages"], is_plain)) {
    return std::nullopt;
  }
  Json prepared = variables;
  for (Json& message : prepared["messages"]) {
    if (message["role"] == "assistant") reasoning_format->PrepareMessage(message);
  }
  tool_format->PrepareChat(prepared, gaps);
  return prepared;
}

std::optional<Json> ChatDialect::Adapt(const Json& variables) const {
  Json adapted = variables;
  tool_format->AdaptChat(adapted);
  if (adapted == variables) return std::nullopt;
  return adapted;
}

Json OneCallAtATime(const Json& messages) {
  Json parted = Json::array();
  for (auto next = messages.begin(); next != messages.end();) {
    const Json& message = *next++;
    if (!message.contains("tool_calls") || message["tool_calls"].size() < 2) {
      parted.push_back(message);
      continue;
    }
    std::multimap<Json, const Json*> results;
    for (; next != messages.end() && (*next)["role"] == "tool"; ++next) {
      results.emplace(next->value("tool_call_id", ""), &*next);
    }
    Json own = message;  // The first has the text and the reasoning.
    for (const Json& call : message["tool_calls"]) {
      own["tool_calls"] = Json::array({call});
      parted.push_back(std::exchange(own, {{"role", "assistant"}, {"content", ""}}));
      const Json id = call.value("id", "");
      if (results.contains(id))
        parted.push_back(*results.extract(results.lower_bound(id)).mapped());
    }
    for (const auto& [id, result] : results) parted.push_back(*result);
  }
  return parted;
}

std::optional<Json> WithDroppedPartMoved(Json variables, std::string_view complaint) {
  for (const auto& [dropped, apply] : kRewrites) {
    if (complaint.find(dropped) == std::string_view::npos) continue;
    Json messages = apply(variables["messages"]);
    if (messages == variables["messages"]) continue;
    variables["messages"] = std::move(messages);
    return variables;
  }
  return std::nullopt;
}

std::optional<Json> WithStricterTurns(Json variables) {
  for (const auto apply : {OneSystemMessage, OneMessageForATurn, WithEmptyTurns, SystemAsUser}) {
    Json messages = apply(variables["messages"]);
    if (messages == variables["messages"]) continue;
    variables["messages"] = std::move(messages);
    return variables;
  }
  return std::nullopt;
}

void DropBillingHeader(std::string& system_text) {
  constexpr std::string_view kHeader = "x-anthropic-billing-header:";
  const size_t start = std::min(system_text.find_first_not_of(" \t\r\n"), system_text.size());
  if (ToLower(system_text.substr(start, kHeader.size())) != kHeader) return;
  system_text.erase(0, system_text.find_first_not_of("\r\n", system_text.find('\n', start)));
}

}  // namespace kvkeep
