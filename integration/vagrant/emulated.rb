# libvirt for an ordinary user on a host with no KVM and no bridges. The guest reaches nothing, so its box
# must hold the QEMU guest agent and all that provisioning installs, as build-box.sh's does.
def emulate(machine, ssh_port)
  machine.vm.boot_timeout = 900
  machine.ssh.host = "127.0.0.1"
  machine.ssh.port = ssh_port

  # vagrant-libvirt does without its management network only if the agent can report another interface.
  machine.vm.network "private_network", auto_config: false,
    libvirt__tunnel_type: "udp",
    libvirt__tunnel_local_ip: "127.0.0.1", libvirt__tunnel_local_port: ssh_port,
    libvirt__tunnel_ip: "127.0.0.1", libvirt__tunnel_port: ssh_port + 100

  machine.vm.provider "libvirt" do |libvirt|
    libvirt.uri = libvirt.system_uri = "qemu:///session"
    libvirt.qemu_use_session = true
    libvirt.driver = "qemu"
    libvirt.cpu_mode = "custom"
    libvirt.cpu_model = "qemu64"
    libvirt.graphics_type = "none"
    libvirt.mgmt_attach = false
    libvirt.qemu_use_agent = true
    [
      "-netdev", "user,id=ssh,restrict=on,hostfwd=tcp:127.0.0.1:#{ssh_port}-:22",
      "-device", "virtio-net-pci,netdev=ssh,addr=0x10"
    ].each { |argument| libvirt.qemuargs value: argument }
  end
end
