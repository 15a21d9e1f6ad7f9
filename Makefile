# Every target installs what it needs first. See docs/testing.md.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test package bench soak proto vagrant-v1 vagrant-v2

demo:
	@scripts/setup.sh run
	@examples/demo/run.sh

test:
	@scripts/setup.sh test
	@scripts/test.sh $(ARGS)

package:
	@scripts/setup.sh package
	@package/build.sh

bench:
	@scripts/setup.sh integration
	benchmarks/run.sh $(ARGS)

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
	vagrant up $*
	vagrant rsync $*
	vagrant ssh $* -c "sudo /vagrant/integration/vagrant/suite.sh $* $(ARGS)"
