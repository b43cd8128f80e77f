kvkeep_library(base
  SOURCES check.cc digest.cc file_lock.cc files.cc home.cc units.cc
  PUBLIC tl::expected fmt::fmt kvkeep::sodium)
