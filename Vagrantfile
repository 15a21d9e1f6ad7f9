# Two Debian machines for integration/: v1 has only cgroup v1, and v2 only v2.
# `make vagrant-v1` or `make vagrant-v2` brings one up and runs the suite in it. See docs/testing.md.
require_relative "integration/vagrant/emulated"

Vagrant.configure("2") do |config|
  config.vm.box = ENV.fetch("CSUPERVISOR_BOX", "debian/bookworm64")
  config.vm.synced_folder ".", "/vagrant", type: "rsync",
    rsync__exclude: %w[.git/ .venv/ /build/ /dist/ .*_cache/ __pycache__/ *.egg-info/ *.box]

  %w[libvirt virtualbox].each do |name|
    config.vm.provider name do |provider|
      provider.cpus = 2
      provider.memory = 2048
    end
  end

  { "v1" => 2201, "v2" => 2202 }.each do |name, ssh_port|
    config.vm.define name do |machine|
      emulate(machine, ssh_port) if ENV["CSUPERVISOR_VAGRANT_EMULATE"] == "1"
      if name == "v1"
        machine.vm.provision "cgroup-v1", type: "shell", path: "integration/vagrant/boot-v1.sh", reboot: true
      end
      machine.vm.provision "setup", type: "shell", inline: "/vagrant/scripts/setup.sh integration"
    end
  end
end
