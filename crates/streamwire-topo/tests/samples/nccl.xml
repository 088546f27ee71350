<!-- A made-up machine, as NCCL dumps one: two GPUs on two NVSwitches, and a NIC beside the first. -->
<system version="1">
  <cpu numaid="-1" affinity="00000001,0000000f" vendor="AuthenticAMD">
    <pci busid="0000:10:00.0" class="0x060400" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:11:00.0" class="0x030200" vendor="0x10de" link_speed="16.0 GT/s PCIe" link_width="8">
        <gpu dev="0" sm="80" rank="0" gdr="1">
          <nvlink target="0000:c1:00.0" count="6" tclass="0x068000"/>
          <nvlink target="0000:c2:00.0" count="6" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:12:00.0" class="0x020700" vendor="0x15b3" link_speed="Unknown" link_width="0">
        <nic><net name="mlx5_0" dev="0" speed="200000" port="1" gdr="1"/></nic>
      </pci>
    </pci>
    <pci busid="0000:20:00.0" class="0x030200" vendor="0x10de" link_speed="" link_width="0">
      <gpu dev="1" sm="80" rank="1" gdr="1">
        <nvlink target="0000:c1:00.0" count="12" tclass="0x068000"/>
        <nvlink target="0000:20:00.0" count="2" tclass="0x030200"/>
      </gpu>
    </pci>
  </cpu>
</system>
