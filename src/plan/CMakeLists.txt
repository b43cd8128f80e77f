kvkeep_library(plan
  SOURCES alternatives.cc checkpoint.cc config.cc config_fields.cc families.cc footprint.cc
          gguf_spec.cc gpus.cc hardware.cc known_models.cc layer_kinds.cc layers.cc matrices.cc
          model_spec.cc module_patterns.cc name_regex.cc plan.cc plan_json.cc quantisation.cc
          weights.cc
  PUBLIC kvkeep_json kvkeep_layout)

if(KVKEEP_BUILD_PROGRAM)
  kvkeep_library(plan_report
    SOURCES plan_report.cc plan_tables.cc settings.cc
    PUBLIC kvkeep_plan kvkeep_report)
endif()
