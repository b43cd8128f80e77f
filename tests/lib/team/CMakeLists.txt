kvkeep_test(team LIBRARIES kvkeep_team)
