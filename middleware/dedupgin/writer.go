package dedupgin

import (
	"bufio"
	"cmp"
	"context"
	"net"
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A handlerWriter is c.Writer for the protected handlers.
//
// Like Gin's own, it lets the status change until something is written. It holds the status back even
// after WriteHeaderNow, because c.AbortWithError calls that first and only then reports its error.
type handlerWriter struct {
	*client                     // leads to outer middleware
	watched http.ResponseWriter // deduphttp's, which leads to the client
	outcome *outcome.Outcome

	status  int  // 0 until a handler sets one
	fixed   bool // WriteHeaderNow was called, so the status cannot change
	started bool // deduphttp has the status, and the body has begun
	size    int

	stream    context.Context // ends when there is no point in writing more
	endStream context.CancelFunc
}

func (w *handlerWriter) Status() int { return cmp.Or(w.status, w.ResponseWriter.Status()) }

func (w *handlerWriter) Written() bool { return w.fixed || w.started }

func (w *handlerWriter) Size() int {
	if !w.Written() {
		return -1 // as Gin's own does
	}
	return w.size
}

func (w *handlerWriter) WriteHeader(status int) {
	if status > 0 && !w.Written() { // c.Redirect passes -1
		w.status = status
		w.outcome.CheckPanic(status) // the panic is over by the time deduphttp gets the status
	}
}

func (w *handlerWriter) WriteHeaderNow() {
	w.status = w.Status()
	w.fixed = true
}

// hasAnswered reports whether the handlers have left nothing for outer middleware to fill in.
func (w *handlerWriter) hasAnswered() bool {
	return w.started || (w.fixed && w.status == http.StatusNoContent)
}

// sendStatus passes on a status that no body has followed, and leaves the outer writer as it would be without a mode.
func (w *handlerWriter) sendStatus(to http.ResponseWriter) {
	// A 200 that nobody chose is not passed on, or a handler that was cancelled would seem to have succeeded.
	isDefault := w.status == 0 && w.Status() == http.StatusOK
	if w.started || isDefault {
		return
	}
	to.WriteHeader(w.Status())
	if w.fixed {
		w.ResponseWriter.WriteHeaderNow()
	}
}

// start gives deduphttp the status. It leaves WriteHeaderNow to the outer writer, since a writer that compresses
// changes headers in its Write.
func (w *handlerWriter) start() {
	if !w.started {
		w.status = w.Status()
		w.started = true
		w.watched.WriteHeader(w.status)
	}
}

func (w *handlerWriter) Write(p []byte) (int, error) {
	// This is no body yet, so an error may still be rendered. Gin's gzip ends an empty response with such a write.
	if len(p) == 0 && !w.started {
		w.WriteHeaderNow()
		return 0, nil
	}
	w.start()
	n, err := w.watched.Write(p)
	w.size += n
	if err != nil {
		w.endStream()
	}
	return n, err
}

func (w *handlerWriter) WriteString(s string) (int, error) { return w.Write([]byte(s)) }

func (w *handlerWriter) Flush() {
	w.start()
	_ = http.NewResponseController(w.watched).Flush() // Gin's Flush has no error to return
}

func (w *handlerWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.sendStatus(w.watched) // WebSocket libraries write their 101 first
	conn, buffers, err := http.NewResponseController(w.watched).Hijack()
	if err == nil {
		w.started = true
	}
	return conn, buffers, err
}

// CloseNotify does not report a hang-up at once. That would end c.Stream, and half a response would be
// stored as the whole. It waits until a write fails, which none does while the response can be kept.
func (w *handlerWriter) CloseNotify() <-chan bool {
	closed := make(chan bool, 1)
	context.AfterFunc(w.stream, func() { closed <- true })
	return closed
}

func (w *handlerWriter) Unwrap() http.ResponseWriter { return w.watched }

// A watchedWriter is c.Writer under ReportOnly. It changes nothing, and notes what Gin's own writer does not tell afterwards.
type watchedWriter struct {
	gin.ResponseWriter
	outcome *outcome.Outcome

	hasStatus, isHijacked bool
}

func (w *watchedWriter) WriteHeader(status int) {
	if status > 0 && !w.Written() {
		w.hasStatus = true
		w.outcome.CheckPanic(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *watchedWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := w.ResponseWriter.Hijack()
	w.isHijacked = w.isHijacked || err == nil
	return conn, buffers, err
}

func (w *watchedWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// A muteWriter drops what is written to it.
type muteWriter struct{ gin.ResponseWriter }

func (w muteWriter) Header() http.Header                { return w.ResponseWriter.Header().Clone() }
func (muteWriter) WriteHeader(int)                      {}
func (muteWriter) WriteHeaderNow()                      {}
func (muteWriter) Write(p []byte) (int, error)          { return len(p), nil }
func (muteWriter) WriteString(text string) (int, error) { return len(text), nil }
func (muteWriter) Flush()                               {}
