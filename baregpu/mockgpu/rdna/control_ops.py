"""RDNA3's opcodes that steer a wave or wait, and the names of some that the engine refuses."""

CONTROL = {
    "SOPP": {
        **{0: "s_nop", 3: "s_sleep", 4: "s_set_inst_prefetch_distance", 5: "s_clause", 7: "s_delay_alu"},
        **{8: "s_waitcnt_depctr", 9: "s_waitcnt", 10: "s_wait_idle", 16: "s_trap", 17: "s_round_mode"},
        **{18: "s_denorm_mode", 31: "s_code_end", 32: "s_branch", 33: "s_cbranch_scc0", 34: "s_cbranch_scc1"},
        **{35: "s_cbranch_vccz", 36: "s_cbranch_vccnz", 37: "s_cbranch_execz", 38: "s_cbranch_execnz"},
        **{56: "s_incperflevel", 57: "s_decperflevel", 58: "s_ttracedata", 59: "s_ttracedata_imm"},
        **{48: "s_endpgm", 52: "s_wakeup", 53: "s_setprio", 54: "s_sendmsg", 60: "s_icache_inv", 61: "s_barrier"},
    },
    "SOP1": {72: "s_setpc_b64", 73: "s_swappc_b64", 76: "s_sendmsg_rtn_b32", 77: "s_sendmsg_rtn_b64"},
    "SOPK": {
        1: "s_version",
        17: "s_getreg_b32",
        18: "s_setreg_b32",
        19: "s_setreg_imm32_b32",
        20: "s_call_b64",
        24: "s_waitcnt_vscnt",
        25: "s_waitcnt_vmcnt",
        26: "s_waitcnt_expcnt",
        27: "s_waitcnt_lgkmcnt",
    },
    "SMEM": {32: "s_gl1_inv", 33: "s_dcache_inv"},
    "MUBUF": {43: "buffer_gl0_inv", 44: "buffer_gl1_inv"},
    "VOP1": {0: "v_nop"},
    "DS": {20: "ds_nop"},
}

_FORMATTED = [f"buffer_{action}_format_{'xyzw'[:count]}" for action in ("load", "store") for count in range(1, 5)]

# Any other opcode that the tables lack is named by its format and number.
UNIMPLEMENTED = {
    "SOPP": {2: "s_sethalt", 55: "s_sendmsghalt"},
    "SOP1": {74: "s_rfe_b64"},
    "MUBUF": dict(enumerate(_FORMATTED)),
}
