add_library(simulation OBJECT
  engine_simulation.cc event_check.cc paged_simulation.cc simulation.cc simulator_test.cc)
kvkeep_set_flags(simulation)
kvkeep_use_precompiled(simulation product_headers)
target_link_libraries(simulation PUBLIC kvkeep_fakes kvkeep_paged GTest::gmock_main)

add_executable(simulator_test)
target_link_libraries(simulator_test PRIVATE simulation)
add_test(NAME simulator COMMAND simulator_test)

# Links the simulator with a copy of `file` in which `right` is `wrong`, and requires each of the
# simulations that are named after those to fail.
function(plant_bug name file right wrong)
  set(original ${PROJECT_SOURCE_DIR}/src/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  # The copy can replace only an object of its own.
  cmake_path(GET original PARENT_PATH folder)
  set_source_files_properties(${original} DIRECTORY ${folder} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  file(READ ${original} text)
  string(FIND "${text}" "${right}" found)
  if(found EQUAL -1)
    message(FATAL_ERROR "The planted bug ${name} needs src/${file} to have: ${right}")
  endif()
  string(REPLACE "${right}" "${wrong}" text "${text}")
  file(GENERATE OUTPUT ${name}.cc CONTENT "${text}")
  add_executable(planted_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  kvkeep_set_flags(planted_${name})
  kvkeep_compile_as_test(planted_${name})
  target_compile_options(planted_${name} PRIVATE -w)
  set_target_properties(planted_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(planted_${name} PRIVATE simulation)
  foreach(simulation ${ARGN})
    set(run "$<TARGET_FILE:planted_${name}> --gtest_filter='*.${simulation}*'")
    add_test(NAME simulator_catches_${name}_in_${simulation}
      COMMAND sh -c "${run} 2>&1 | grep -E 'Failure$|broken invariant'")
  endforeach()
endfunction()

set(both Engine PagedCache)
plant_bug(tenants_share_keys lib/cache/block_keys.cc
  ".Add(\"tenant\", tenant_key)" "" ${both})
plant_bug(no_copy_on_write lib/cache/block_pool.cc
  "memory_.Copy(place(id), place(copy.id()))" "" ${both})
plant_bug(lost_free_block lib/cache/block_pool.cc
  ".free_resident.push_back(id)" ".bytes += 0" ${both})
plant_bug(unverified_read lib/store/load.cc
  "= write(page)" "= write(page) || true" ${both})
plant_bug(late_read_lands lib/store/load.cc
  "abandoned_ = true" "" ${both})
plant_bug(erasure_spares_pool lib/manager/kv_manager.cc
  "cache_.pool().DropOwner(owner_id)" "" ${both})
plant_bug(nothing_expires lib/manager/kv_manager.cc
  "now_ - ttl_" "Instant::min()" ${both})
# A PagedCache has no events, no beam searches, no bounds and no drafts.
plant_bug(eviction_is_not_announced lib/cache/block_pool.cc
  "key_watcher_(key(id), /*present=*/false)" "(void)id" Engine)
plant_bug(wrong_draft_is_kept lib/engine/choices.cc
  " || choice->token != draft[accepted]" "" Engine)
plant_bug(stale_fork lib/manager/sequence_group.cc
  "branches_[branch.parent]" "branches_[0]" Engine)
plant_bug(bounds_share_keys lib/cache/block_keys.cc
  "schedule.Mark(keys[index - 1])" "keys[index - 1]" Engine)

plant_bug(state_always_in_place lib/cache/recurrent_state.cc
  "!is_shared() && !cache_->options().steps_can_abort" "true" ${both})
# A PagedCache never writes a state in place.
plant_bug(overwritten_checkpoint_hits lib/cache/recurrent_state.cc
  "pool.Drop(lease.id(), keep" "(void)(keep" Engine)
plant_bug(failed_state_is_kept lib/cache/recurrent_state.cc
  "is_being_written_ = true" "" Engine)
