"""PCI functions, driven from user space. Nothing here knows a vendor. docs/pci.md explains the choices.

    for info in sysfs.scan(host, vendor=0x1002):       # only reads
        problem = obstacles.obstacle(host, info)       # only reads
    function = claim.claim(host, info)                 # a `function.PciFunction`; bus mastering is off
    function.resize_bar(0, vram_bytes)                 # before anything is mapped
    registers, vram = function.map_registers(5), function.map_memory(0)
    ...                                                # stop whatever the last owner left running
    function.reclaim_abandoned_memory()
    function.set_bus_master(True)
    ring = function.allocate_dma(size)
    ...                                                # work; stop the card
    function.release()

Probing needs only `sysfs` and `obstacles`, which import little.
"""
