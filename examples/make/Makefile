PYTHON ?= python3
CXXFLAGS ?= -O2
# `import` uses the installed generator's support code, and not a copy.
RUNTIME ?= embed

RUNTIME_INCLUDE := $(shell $(PYTHON) -m gen_functionalization path include)
TORCH_INCLUDE := $(shell $(PYTHON) -m gen_functionalization path torch-include)
TORCH_LIB := $(shell $(PYTHON) -m gen_functionalization path torch-lib)
GENERATE := $(PYTHON) -m gen_functionalization --yaml ops.yaml --namespace counting \
	--name counting --runtime $(RUNTIME) -o build/generated
OUTPUTS := $(shell $(GENERATE) --list-outputs)
$(if $(OUTPUTS),,$(error gen-functionalization failed))

build/libcounting.so: build/generated/counting.o
	$(CXX) -shared $^ -L$(TORCH_LIB) -lc10 -ltorch_cpu -o $@

%.o: %.cpp $(filter %.h,$(OUTPUTS))
	$(CXX) -std=c++20 -fPIC -fvisibility=hidden -isystem $(TORCH_INCLUDE) \
		-iquote $(RUNTIME_INCLUDE) $(CXXFLAGS) -c $< -o $@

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
