package deduphttp

import "runtime"

// isTimeoutHandlersAnswer reports whether the write that is under way is the 503 of an [http.TimeoutHandler]
// inside the mode, whose handler is still running. Nothing in the response tells it from a 503 of
// that handler's own, so this looks at the stack: only its own answer goes through io.WriteString.
func isTimeoutHandlersAnswer() bool {
	var callers [32]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(1, callers[:])])
	callee := ""
	for {
		frame, more := frames.Next()
		if frame.Function == "net/http.(*timeoutHandler).ServeHTTP" {
			return callee == "io.WriteString"
		}
		if !more {
			return false
		}
		callee = frame.Function
	}
}
