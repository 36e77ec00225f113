cmake_minimum_required(VERSION 3.20)
project(cache_ops LANGUAGES CXX)

find_package(GenFunctionalization CONFIG REQUIRED)
gen_functionalization(cache_kernels YAML ops.yaml NAMESPACE cache SHARDS 2)
