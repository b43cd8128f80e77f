kvkeep_test(report LIBRARIES kvkeep_report)
