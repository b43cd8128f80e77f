// Configuration: a model's config.json with what lies beside it, GGUF metadata, and the tenants
// file. An input is one of these. A config's members "side_file", "index" and "header" become the
// quantisation config, the checkpoint's index and the header of a safetensors file.
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "fuzz/fuzz.h"
#include "lib/plan/checkpoint.h"
#include "lib/plan/config.h"
#include "lib/plan/gguf_spec.h"
#include "lib/plan/plan_json.h"
#include "server/http/tenants.h"
#include "support/temp_dir.h"

namespace kvkeep {
namespace {

void WriteCheckpoint(const std::filesystem::path& folder, const Json& input) {
  if (input.contains("side_file")) {
    WriteFile(folder / plan::kQuantisationFiles[0], ToText(input["side_file"]));
  }
  const std::string shard = input.contains("index") ? "shard.safetensors" : "model.safetensors";
  if (input.contains("header")) {
    const std::string header = ToText(input["header"]);
    const uint64_t size = header.size();
    WriteFile(folder / shard, std::string(reinterpret_cast<const char*>(&size), 8) + header);
  }
  if (!input.contains("index")) return;
  Json index = input["index"];
  // The reader opens the files that an index names, so the names are ours.
  if (index.contains("weight_map")) {
    for (Json& name : index["weight_map"]) name = name.is_string() ? Json(shard) : Json();
  }
  WriteFile(folder / plan::kCheckpointIndex, ToText(index));
}

// UndefinedBehaviorSanitizer sees any size that overflows on the way.
void CheckPlan(const Result<plan::ModelSpec>& model, std::minstd_rand random) {
  if (!model) return KVKEEP_CHECK(!model.error().message.empty());
  KVKEEP_CHECK(plan::CheckSpec(*model));
  if (const auto& weights = model->weights) {
    KVKEEP_CHECK(weights->bytes >= 0 && weights->active_parameters <= weights->parameters);
  }
  plan::PlanOptions options{.context_tokens = 1 << random() % 28, .users = 1 << random() % 30};
  options.hardware.gpu_memory_bytes = int64_t{1} << (30 + random() % 12);
  const Result<plan::Plan> plan = plan::MakePlan(*model, options);
  if (!plan) return;
  KVKEEP_CHECK(plan->bytes_per_user > 0 && plan->total_bytes >= plan->allocated_bytes_per_user);
  KVKEEP_CHECK(plan->capacity->max_users >= 0);
  KVKEEP_CHECK(plan::ToJson(*plan).is_object());
}

// A file that is accepted leaves the server closed, but to each key as its own tenant.
void CheckTenants(const std::filesystem::path& file, const Json& input) {
  const Result<Tenants> tenants = Tenants::Load("", file);
  if (!tenants) return;
  KVKEEP_CHECK(tenants->Authenticate({}) == nullptr);
  for (const Json& listed : input.at("tenants")) {
    const std::string key = listed.at("api_key");
    const auto tenant = tenants->Authenticate({.headers = {{"authorization", "Bearer " + key}}});
    KVKEEP_CHECK(tenant != nullptr && listed.at("name") == tenant->name);
    KVKEEP_CHECK(tenant->admin == (listed.value("admin", Json()) == true));
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  const TempDir folder;
  const Json document = ParseJson(input).value_or(Json());
  WriteFile(folder.path() / "config.json", input);
  if (document.contains("tenants")) return CheckTenants(folder.path() / "config.json", document);
  if (document.contains("general.architecture")) {
    return CheckPlan(plan::SpecFromGguf(document), RandomFor(input));
  }
  WriteCheckpoint(folder.path(), document);
  CheckPlan(plan::ReadConfig(folder.path()), RandomFor(input));
}

}  // namespace kvkeep
