/* A multiboot kernel that keeps changing a word in each page from 2 MiB to 34 MiB. */
	.code32
	.globl _start
	.long 0x1badb002, 0, -0x1badb002
_start:
	mov $0x200000, %edi
1:	incl (%edi)
	add $0x1000, %edi
	cmp $0x2200000, %edi
	jb 1b
	jmp _start
