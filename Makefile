# Every target installs what it needs first. See docs/testing.md.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

QUICK := lint types unit host v2
SLOW := sweeps v2-lengthy conda mpi package v1 systemd-v1 systemd-v2

.PHONY: demo test test-slow test-all test-cluster test-frameworks package bench soak proto vagrant-v1 vagrant-v2

demo:
	@scripts/setup.sh run
	@examples/demo/run.sh

test:
	@scripts/setup.sh test
	@scripts/test.sh $(or $(ARGS),$(QUICK))

test-slow:
	@scripts/setup.sh test
	@scripts/test.sh $(SLOW)

test-all:
	@scripts/setup.sh test
	@scripts/test.sh $(QUICK) $(SLOW)

test-cluster:
	@scripts/need-crane.sh "$(CRANE)"
	@scripts/setup.sh cluster
	@CI=true CRANE="$(abspath $(CRANE))" scripts/test.sh cluster $(ARGS)

test-frameworks:
	@scripts/programs.sh frameworks
	@CLUSTERS=1 $(MAKE) test-cluster ARGS="-o python_files=frameworks.py $(ARGS)"

package:
	@scripts/setup.sh package
	@package/build.sh

bench:
	$(if $(CRANE),@scripts/need-crane.sh "$(CRANE)")
	@scripts/setup.sh $(if $(CRANE),cluster,integration)
	benchmarks/run.sh $(if $(CRANE),--crane "$(abspath $(CRANE))") $(ARGS)

soak:
	@scripts/setup.sh integration
	.venv/bin/python -m integration.soak $(ARGS)

proto:
	@scripts/setup.sh integration
	.venv/bin/python -m grpc_tools.protoc -Icsupervisor/craned/wire \
		--descriptor_set_out=csupervisor/craned/wire/crane.desc crane.proto
	.venv/bin/python -m grpc_tools.protoc -Icsupervisor/containers \
		--descriptor_set_out=csupervisor/containers/cri.desc cri.proto

vagrant-v1 vagrant-v2: vagrant-%:
	@integration/vagrant/run.sh $* $(ARGS)
