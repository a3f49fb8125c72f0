// A program with no C library, which sees the registers as exec leaves them.
// case: cflag=-nostdlib cflag=-static cflag=-fno-stack-protector

// Exits with 0 if every general register is zero, the stack is aligned and the control words have their defaults.
__asm__(".globl _start\n_start:\n"
        ".irp r,rax,rbx,rcx,rdx,rsi,rbp,r8,r9,r10,r11,r12,r13,r14,r15\n or %\\r, %rdi\n.endr\n"
        "mov %esp, %eax; and $15, %eax; or %rax, %rdi\n"
        "stmxcsr -4(%rsp); mov -4(%rsp), %eax; xor $0x1f80, %eax; or %rax, %rdi\n"
        "fnstcw -2(%rsp); movzwl -2(%rsp), %eax; xor $0x37f, %eax; or %rax, %rdi\n"
        "test %rdi, %rdi; setnz %dil; mov $60, %eax; syscall");

#define CASE(name)
CASE(registers_are_clear)
