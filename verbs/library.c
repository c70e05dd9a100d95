//go:build linux

#include "bridge.h"
#if HDTX_HAS_HEADERS
#include "library.h"
#include <dlfcn.h>

struct hdtx_library hdtx_lib;

// dlerror's text belongs to this thread, which Go may hand to another goroutine.
const char *hdtx_complaint(void)
{
	static char text[512];
	const char *error = dlerror();
	return strncpy(text, error ? error : "unknown error", sizeof text - 1);
}

const char *hdtx_load(void)
{
	void *library;
#define RESOLVE(name) if (!(hdtx_lib.name = dlsym(library, #name))) return hdtx_complaint();
	if (!(library = dlopen("libibverbs.so.1", RTLD_NOW)))
		return hdtx_complaint();
	VERBS_FUNCTIONS(RESOLVE)
	if (!(library = dlopen("librdmacm.so.1", RTLD_NOW)))
		return hdtx_complaint();
	CM_FUNCTIONS(RESOLVE)
	return NULL;
}

const char *hdtx_status_text(int status) { return hdtx_lib.ibv_wc_status_str(status); }
#endif
