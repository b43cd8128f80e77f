find_package(ICU REQUIRED COMPONENTS uc)

kvkeep_library(grammar PUBLIC kvkeep_text PRIVATE ICU::uc)
