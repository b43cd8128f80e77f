// Reads the fields that every API's routes take alike: sampling, limits, vLLM's extensions and
// kvkeep's own, and the parts that their chats have in common. Errors are left in the body's
// status.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/json/field.h"
#include "server/chat/prompt_builder.h"
#include "server/generation/request.h"
#include "server/generation/served_model.h"
#include "server/http/tenants.h"

namespace kvkeep {

inline constexpr size_t kMaxTools = 1024;

// A field that is not honoured. To ignore it would give the client a different answer from the one
// that it asked for, with no sign of that.
struct UnsupportedField {
  std::string_view name;
  std::vector<std::string_view> neutral_values;  // As JSON. These pass, as null does.
};

void RejectFields(const Field& body, std::span<const UnsupportedField> fields);

// Those of other servers, which no route honours.
extern const std::vector<UnsupportedField> kUnsupportedFields;

// The model's prompt builder for one caller: with the word memo of its tenant and `cache_salt`, and
// the context that its bound allows. The work of a call stops if its client goes.
PromptBuilder PromptsFor(const ServedModel& model, const std::string& tenant, const Field& body);
PromptBuilder PromptsFor(const ServedModel& model, const Call& call, const Field& body);

// A request that lacks only what each API words in its own way. `max_tokens` may be 0 only if its
// default is.
ApiRequest ReadSharedFields(const Field& body, int32_t default_max_tokens, int32_t max_beams,
                            const GenerationDefaults& model_defaults = {});

std::vector<std::string> ReadStopStrings(const Field& stop);
// `logit_bias`, `stop_token_ids` and `min_tokens`, for options that have their `max_tokens`.
void ReadTokenRules(const Field& body, const Vocabulary& vocabulary, GenerationOptions& options);
std::vector<Token> ReadTokens(const Field& list, const Vocabulary& vocabulary);

std::vector<Field> ListMessages(const Field& body);
std::vector<Field> ListTools(const Field& body);

// What becomes of an image or a file. An agent sends its history again and again, so to refuse a
// part of that would end the conversation. Only one in the user's new question is refused.
enum class Media { kRefused, kNoted };

// What the model reads in place of a part of this type, in any API's words, if that is media.
std::optional<std::string> MediaNote(std::string_view type);

std::string ReadPart(const Field& part, Media media);
// A string, or parts, which are joined with line breaks as in vLLM.
std::string ReadText(const Field& content, Media media = Media::kRefused);

// Adds it to `names`, which must not have it.
std::string ReadToolName(const Field& field, std::set<std::string>& names);

// Adds `chat_template_kwargs`, which overrule the variables that are there.
void ReadTemplateVariables(const Field& body, Json& variables);

// It borrows the document.
JsonSchema ReadSchema(const Field& schema, bool strict);

// The schema of a tool that has none: it takes an empty object.
extern const Json kNoParameters;

// Of an old call. Templates expect an object. A model can have written what is not one, and that
// stays text.
Json ReadArguments(const Field& arguments);

// OpenAI's `auto`, `none` or `required`, for a demand that has its tools.
void ReadCallMode(const Field& field, ReplyDemand& demand);

// Narrows the demand to one call of the tool that `name` names.
void ForceTool(const Field& name, ReplyDemand& demand);

}  // namespace kvkeep
