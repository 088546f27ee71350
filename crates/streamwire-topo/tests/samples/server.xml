<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<!-- A made-up server: two packages, three GPUs, two NICs, and NUMA nodes without CPUs or without memory. -->
<topology version="2.0">
  <object type="Machine" cpuset="0x00000fff" allowed_cpuset="0x000007ff" gp_index="1">
    <info name="HostName" value="server"/>
    <object type="Package" os_index="0" cpuset="0x000000ff" gp_index="2">
      <info name="CPUModel" value="Example CPU"/>
      <object type="NUMANode" os_index="0" cpuset="0x000000ff" gp_index="3" local_memory="64000000000"/>
      <object type="NUMANode" os_index="2" subtype="HBM" cpuset="0x0" gp_index="4" local_memory="16000000000"/>
      <object type="Core"><object type="PU" os_index="0"/><object type="PU" os_index="4"/></object>
      <object type="Core"><object type="PU" os_index="1"/><object type="PU" os_index="5"/></object>
      <object type="Core"><object type="PU" os_index="2"/><object type="PU" os_index="6"/></object>
      <object type="Core"><object type="PU" os_index="3"/><object type="PU" os_index="7"/></object>
      <object type="Bridge" bridge_type="0-1">
        <object type="Bridge" bridge_type="1-1" pci_busid="0000:00:01.0" pci_link_speed="16.0">
          <object type="Bridge" bridge_type="1-1" pci_busid="0000:01:00.0" pci_link_speed="32.0">
            <object type="PCIDev" pci_busid="0000:02:00.0" pci_type="0302 [10de:20b0] [10de:134f] a1" pci_link_speed="32.0">
              <object type="OSDev" name="cuda0" osdev_type="5"><info name="CUDAGlobalMemorySize" value="1000000"/></object>
              <object type="OSDev" name="opencl0d0" osdev_type="5"><info name="OpenCLDeviceType" value="GPU"/></object>
              <object type="OSDev" name="nvml0" osdev_type="1" gp_index="10"><info name="GPUModel" value="Example GPU"/></object>
            </object>
            <object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0302 [10de:20b0] [10de:134f] a1" pci_link_speed="32.0">
              <object type="OSDev" name="nvml1" osdev_type="1" gp_index="11"><info name="GPUModel" value="Example-40GB"/></object>
            </object>
            <object type="PCIDev" pci_busid="0000:04:00.0" pci_type="0207 [15b3:1013] [15b3:0013] 00" pci_link_speed="0.0">
              <object type="OSDev" name="ib0" osdev_type="2"/>
              <object type="OSDev" name="mlx5_0" osdev_type="3"/>
            </object>
          </object>
        </object>
        <object type="PCIDev" pci_busid="0000:05:00.0" pci_type="0300 [1a03:2000] [1028:0518] 21"/>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x00000f00" gp_index="5">
      <object type="NUMANode" os_index="1" cpuset="0x00000f00" gp_index="6"/>
      <object type="Core"><object type="PU" os_index="8"/><object type="PU" os_index="10"/></object>
      <object type="Core"><object type="PU" os_index="9"/><object type="PU" os_index="11"/></object>
      <object type="Bridge" bridge_type="0-1">
        <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [10de:20b0] [10de:134f] a1" pci_link_speed="32.0">
          <object type="OSDev" name="nvml2" osdev_type="1" gp_index="12"/>
        </object>
        <object type="PCIDev" pci_busid="0000:82:00.0" pci_type="0200 [8086:1521] [1028:0000] 01" pci_link_speed="2.0">
          <object type="OSDev" name="eth0" osdev_type="2"/>
        </object>
      </object>
    </object>
  </object>
  <distances2 type="NUMANode" nbobjs="2" kind="5" name="NUMALatency" indexing="os">
    <indexes length="4">0 1 </indexes>
    <u64values length="12">10 30 30 10 </u64values>
  </distances2>
  <distances2hetero nbobjs="3" kind="25" name="NVLinkBandwidth">
    <indexes length="27">OSDev:10 OSDev:11 OSDev:12 </indexes>
    <u64values length="40">1000000 100000 0 100000 1000000 50000 </u64values>
    <u64values length="16">0 50000 1000000 </u64values>
  </distances2hetero>
  <memattr name="Bandwidth" flags="5">
    <memattr_value target_obj_type="NUMANode" target_obj_gp_index="3" value="131072" initiator_cpuset="0x000000ff"/>
  </memattr>
</topology>
