find_package(llama REQUIRED)

add_subdirectory(matmul)
add_subdirectory(llama)
add_subdirectory(text)
add_subdirectory(chat)
add_subdirectory(quality)
add_subdirectory(http)
add_subdirectory(generation)
