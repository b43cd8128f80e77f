kvkeep_library(engine
  SOURCES bound_rules.cc deferred_choices.cc engine.cc explainer.cc loop.cc mailbox.cc
          shared_constants.cc step_views.cc
          tiering/erasures.cc tiering/lookups.cc tiering/restore.cc tiering/restorer.cc
          tiering/tiering.cc tiering/write_behind.cc
  PUBLIC kvkeep_schedule kvkeep_tiers)
