kvkeep_test(json LIBRARIES kvkeep_json)
