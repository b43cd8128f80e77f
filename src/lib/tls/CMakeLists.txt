kvkeep_library(tls PUBLIC kvkeep_base PRIVATE OpenSSL::SSL)
