kvkeep_library(base PUBLIC tl::expected fmt::fmt kvkeep::sodium)
