# The files are ready: rpm is not to strip, compile or rewrite them.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: csupervisor
Version: @VERSION@
Release: 1
Summary: Job-step supervisor for CraneSched
# rpm insists on this tag.
License: Unspecified
AutoReqProv: no
Requires: glibc >= 2.28, bash

%description
Runs job steps under craned, with the whole Prolog/Epilog system.
It carries its own Python.

%install
cp -al %{staged}/usr %{buildroot}

%posttrans -f %{_sourcedir}/after-install.sh

%preun -f %{_sourcedir}/before-removal.sh

%files
%defattr(-,root,root,-)
/usr/bin/csupervisor*
/usr/lib/csupervisor
/usr/lib/systemd/system/csupervisor-recover.service
/usr/lib/systemd/system/multi-user.target.wants/csupervisor-recover.service
/usr/share/bash-completion/completions/csupervisor
/usr/share/doc/csupervisor
/usr/share/man/man1/csupervisor*
