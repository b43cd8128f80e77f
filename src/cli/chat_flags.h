// The flags that say how chats become prompts.
#pragma once

#include <string>
#include <vector>

#include "cli/command.h"
#include "server/chat/chat_dialect.h"

namespace kvkeep {

struct ChatFlags {
  std::string template_file;
  std::string tool_call_parser = "auto";
  bool keep_billing_header = false;
};

std::vector<Argument> ChatArguments(ChatFlags& flags);

// Reads the template, and fails if it does not compile.
Result<ChatOptions> LoadChatOptions(const ChatFlags& flags);

}  // namespace kvkeep
