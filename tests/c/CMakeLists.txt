# A user's project, for test_install.py.
cmake_minimum_required(VERSION 3.16)
project(haltgate_user C)

find_package(haltgate 99 QUIET)
if(haltgate_FOUND)
  message(FATAL_ERROR "haltgate claims a version that it does not have")
endif()
find_package(haltgate 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(with_shared verdicts.c)
target_link_libraries(with_shared haltgate::haltgate Threads::Threads)

add_executable(with_static verdicts.c)
target_link_libraries(with_static haltgate::static Threads::Threads)
