kvkeep_test(layout SOURCES kv_format_test.cc layout_test.cc LIBRARIES kvkeep_layout)
