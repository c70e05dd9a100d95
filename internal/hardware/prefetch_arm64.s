#include "textflag.h"

TEXT ·Prefetch(SB), NOSPLIT, $0-8
	MOVD p+0(FP), R0
	PRFM (R0), PLDL1KEEP
	RET

TEXT ·PrefetchSpans(SB), NOSPLIT, $0-40
	MOVD base+0(FP), R0
	MOVD offset+8(FP), R1
	MOVD length+16(FP), R2
	MOVD stride+24(FP), R3
	MOVD count+32(FP), R4
	MOVD $65, R7
	SUB R1, R2
next:
	MOVD (R1), R5
	MOVWU (R1)(R2), R6
	ADD R0, R5
	CMP R7, R6
	CSEL HI, R7, R6, R6
	ADD R5, R6
	SUB $1, R6
	PRFM (R5), PLDL1KEEP
	PRFM (R6), PLDL1KEEP
	ADD R3, R1
	SUB $1, R4
	CBNZ R4, next
	RET
