cmake_minimum_required(VERSION 3.10)
project(hello C)

find_package(rankwire 0.1 CONFIG REQUIRED)

add_executable(hello hello.c)
target_link_libraries(hello PRIVATE rankwire::rankwire)

add_executable(hello-static hello.c)
target_link_libraries(hello-static PRIVATE rankwire::static)
