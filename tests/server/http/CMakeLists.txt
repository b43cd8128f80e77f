kvkeep_test(http LIBRARIES kvkeep_http OpenSSL::Crypto)
