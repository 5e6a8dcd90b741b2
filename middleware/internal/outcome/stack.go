package outcome

import (
	"net/http"
	"runtime"
	"slices"
)

// Middleware inside a mode may answer for a handler that has panicked or is still running.
// Nothing in such a response tells it from a failure of the handler's own, but the stack of its writer does.

// CheckPanic is called as a status is written. Middleware that recovers writes its 5xx while the panic is on the stack.
func (o *Outcome) CheckPanic(status int) {
	if status >= http.StatusInternalServerError && slices.Contains(callers(), "runtime.gopanic") {
		o.report(func(f *Facts) { f.Panicked = true })
	}
}

// CheckTimeout is called as a body begins. An [http.TimeoutHandler] writes its own 503 with io.WriteString, and its handler's without.
func (o *Outcome) CheckTimeout(status int) {
	if status != http.StatusServiceUnavailable {
		return
	}
	stack := callers()
	at := slices.Index(stack, "net/http.(*timeoutHandler).ServeHTTP")
	if at > 0 && stack[at-1] == "io.WriteString" {
		o.Cancel(http.ErrHandlerTimeout)
	}
}

// callers returns the names of the innermost functions on the stack, each before the one that has called it.
func callers() (names []string) {
	var counters [64]uintptr
	depth := runtime.Callers(1, counters[:])
	frames := runtime.CallersFrames(counters[:depth])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		names = append(names, frame.Function)
	}
	return names
}
