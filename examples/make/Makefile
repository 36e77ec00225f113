PYTHON ?= python3
CXXFLAGS ?= -O2

TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
GENERATE := $(PYTHON) -m gen_functionalization --yaml ops.yaml --namespace counting \
	--name counting -o build/generated
OUTPUTS := $(shell $(GENERATE) --list-outputs)
$(if $(OUTPUTS),,$(error gen-functionalization failed))

build/libcounting.so: build/generated/counting.o
	$(CXX) -shared $^ -L$(TORCH)/lib -lc10 -ltorch_cpu -o $@

%.o: %.cpp $(filter %.h,$(OUTPUTS))
	$(CXX) -std=c++20 -fPIC -fvisibility=hidden -isystem $(TORCH)/include $(CXXFLAGS) -c $< -o $@

# The stamp records that the generator ran. An output that did not change keeps its
# time, so nothing is compiled again.
$(OUTPUTS): build/generated.stamp ;
build/generated.stamp: Makefile
	$(GENERATE) --stamp $@ --depfile $@.d
-include build/generated.stamp.d

# Generate again if an output, or a file that the depfile names, is gone.
ifneq ($(OUTPUTS),$(foreach path,$(OUTPUTS),$(wildcard $(path))))
.PHONY: build/generated.stamp
endif
/%: ;
