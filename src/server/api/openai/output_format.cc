#include "server/api/openai/output_format.h"

#include <algorithm>
#include <array>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/api/shared_fields.h"

namespace kvkeep::openai {
namespace {

constexpr size_t kMaxTextChoices = 10'000;

// `disable_any_whitespace` passes, since JSON is always written as it asks.
const std::vector<UnsupportedField> kUnsupportedStructures = {
    {"disable_additional_properties", {"false"}},
    {"structural_tag", {}},
    {"whitespace_pattern", {}},
};

std::optional<JsonSchema> ReadResponseFormat(const Field& format) {
  if (!format.present()) return std::nullopt;
  const std::optional<std::string> type = format["type"].Required().String();
  if (type == "text") return std::nullopt;
  if (type == "json_object") return ReadSchema(format["schema"], /*strict=*/false);
  if (type != "json_schema") format["type"].Reject("must be text, json_object or json_schema");
  const Field given = format["json_schema"];
  return ReadSchema(given.Required()["schema"], given["strict"].Bool().value_or(false));
}

// A schema, or its text.
void ReadStructuredJson(const Field& field, ReplyDemand& demand) {
  if (!field.is_string()) return void(demand.json = ReadSchema(field, /*strict=*/true));
  Result<Json> parsed = ParseJson(*field.String());
  if (!parsed || !parsed->is_object()) return field.Reject("must be a JSON object, or its text");
  demand.own_schema = std::make_shared<Json>(std::move(*parsed));
  demand.json = JsonSchema{.schema = demand.own_schema.get(), .path = field.path(), .strict = true};
}

TextForm ReadTextForm(const Field& field, TextForm::Kind kind) {
  TextForm form{.kind = kind, .path = field.path()};
  const bool is_list = kind == TextForm::Kind::kChoice;
  for (const Field& text : is_list ? field.Items(kMaxTextChoices) : std::vector{field}) {
    form.texts.push_back(text.String().value_or(""));
  }
  if (form.texts.empty()) field.Reject("must not be empty");
  return form;
}

}  // namespace

ReplyDemand ReadOutputFormat(const Field& body) {
  using enum TextForm::Kind;
  ReplyDemand demand{.json = ReadResponseFormat(body["response_format"])};
  const Field given = body["structured_outputs"];
  if (!given.present()) return demand;
  RejectFields(given, kUnsupportedStructures);
  if (demand.json) given.Reject("cannot be sent with a 'response_format'");
  constexpr std::array kKinds = {"json", "json_object", "regex", "choice", "grammar"};
  if (std::ranges::count_if(kKinds, [&](const char* key) { return given[key].present(); }) != 1) {
    given.Reject("must have exactly one of 'json', 'json_object', 'regex', 'choice' and 'grammar'");
  }
  if (given["json"].present()) ReadStructuredJson(given["json"], demand);
  if (const std::optional<bool> any_object = given["json_object"].Bool()) {
    if (!*any_object) given["json_object"].Reject("must be true, or be left out");
    demand.json = JsonSchema{.path = given["json_object"].path()};
  }
  for (const auto& [key, kind] :
       {std::pair{"regex", kRegex}, {"choice", kChoice}, {"grammar", kGrammar}}) {
    if (given[key].present()) demand.text = ReadTextForm(given[key], kind);
  }
  return demand;
}

}  // namespace kvkeep::openai
