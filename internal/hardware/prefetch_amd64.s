#include "textflag.h"

TEXT ·Prefetch(SB), NOSPLIT, $0-8
	MOVQ p+0(FP), AX
	PREFETCHT0 (AX)
	RET

TEXT ·PrefetchSpans(SB), NOSPLIT, $0-40
	MOVQ base+0(FP), AX
	MOVQ offset+8(FP), SI
	MOVQ length+16(FP), DI
	MOVQ stride+24(FP), BX
	MOVQ count+32(FP), CX
	MOVL $65, R10
	SUBQ SI, DI
next:
	MOVQ (SI), DX
	MOVL (SI)(DI*1), R8
	ADDQ AX, DX
	CMPL R8, R10
	CMOVLHI R10, R8
	PREFETCHT0 (DX)
	PREFETCHT0 -1(DX)(R8*1)
	ADDQ BX, SI
	DECQ CX
	JNZ next
	RET
