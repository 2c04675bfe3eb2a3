/* A plug-in for qemu-user that records what one thread executes between two system calls whose first argument is MARK.
 *
 * It counts every instruction, and keeps BURSTS runs of BURST_LENGTH consecutive ones, evenly spread, for which it
 * needs the stretch twice: the first time to learn its length. So a program makes three marks, around two equal runs.
 *
 * At the third it writes lines to RECORD: "executed COUNT", then for each burst "burst ADDRESS", followed by the
 * bytes of one instruction a line. simulation.py defines the names in capitals.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Distributions ship no header for this interface. */
struct translation;
struct instruction;
int qemu_plugin_version = INTERFACE;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void *callback);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void *callback);
void qemu_plugin_register_vcpu_tb_exec_cb(struct translation *, void *callback, int flags, void *data);
size_t qemu_plugin_tb_n_insns(struct translation *);
struct instruction *qemu_plugin_tb_get_insn(struct translation *, size_t index);
size_t qemu_plugin_insn_size(struct instruction *);
uint64_t qemu_plugin_insn_vaddr(struct instruction *);
void *qemu_plugin_insn_haddr(struct instruction *);

struct block {
    uint64_t address;
    size_t count;
    struct {
        const uint8_t *bytes;
        size_t size;
    } instructions[];
};

static enum { BEFORE, COUNTING, RECORDING, AFTER } stage;
static unsigned observed_thread;
static uint64_t executed, spacing, next_burst, left_in_burst;
static FILE *record;

static void execute(unsigned thread, struct block *block) {
    if (stage == BEFORE || stage == AFTER || thread != observed_thread) return;
    if (stage == COUNTING || (!left_in_burst && executed + block->count <= next_burst)) {
        executed += block->count;
        return;
    }
    for (size_t index = 0; index < block->count; index++, executed++) {
        if (executed == next_burst) {
            fprintf(record, "burst %llu\n", (unsigned long long)block->address);
            left_in_burst = BURST_LENGTH;
            next_burst += spacing;
        }
        if (!left_in_burst) continue;
        left_in_burst--;
        for (size_t at = 0; at < block->instructions[index].size; at++)
            fprintf(record, "0x%02x ", block->instructions[index].bytes[at]);
        fputc('\n', record);
    }
}

static void translate(uint64_t plugin, struct translation *translation) {
    size_t count = qemu_plugin_tb_n_insns(translation);
    struct block *block = malloc(sizeof *block + count * sizeof *block->instructions);
    block->address = qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(translation, 0));
    block->count = count;
    for (size_t index = 0; index < count; index++) {
        struct instruction *instruction = qemu_plugin_tb_get_insn(translation, index);
        block->instructions[index].bytes = qemu_plugin_insn_haddr(instruction);
        block->instructions[index].size = qemu_plugin_insn_size(instruction);
    }
    qemu_plugin_register_vcpu_tb_exec_cb(translation, execute, 0, block);
}

static void call_system(uint64_t plugin, unsigned thread, int64_t number, uint64_t argument) {
    if ((uint32_t)argument != MARK || stage == AFTER) return;
    observed_thread = thread;
    if (++stage == RECORDING) {
        record = fopen(RECORD, "w");
        fprintf(record, "executed %llu\n", (unsigned long long)executed);
        spacing = executed / BURSTS > BURST_LENGTH ? executed / BURSTS : BURST_LENGTH;
        executed = 0;
    } else if (stage == AFTER) {
        fclose(record);
    }
}

int qemu_plugin_install(uint64_t plugin, const void *information, int count, char **arguments) {
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, translate);
    qemu_plugin_register_vcpu_syscall_cb(plugin, call_system);
    return 0;
}
