package deduphttp

import (
	"bufio"
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"

	"github.com/felixge/httpsnoop"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
	"github.com/dedup/dedup/middleware/internal/ran"
)

// A watcher passes a response on to the client as it is written, and takes notes.
type watcher struct {
	client       http.ResponseWriter
	beforeHeader func()                // may be nil; the status is decided when it is called
	isSureToKeep func(status int) bool // may be nil; a retry after such a response runs nothing
	keepBody     bool
	handlerCtx   context.Context
	outcome      *outcome.Outcome

	status int   // 0 until it is decided, and 101 after a Hijack
	length int64 // the Content-Length that went out with the status, or -1
	size   int64
	body   []byte // at most one byte over MaxResult

	refusal      ProblemType // empty unless the response is a refusal by this mode or an inner one
	flushedEmpty bool        // so net/http did not guess a Content-Type
	toldOfHangUp bool

	// These two are set once the handler has returned.
	ending ending
	facts  outcome.Facts
}

// commit comes before the client's WriteHeader, in which outer middleware adds its own headers.
func (w *watcher) commit(status int) {
	if w.status != 0 {
		return
	}
	header := w.client.Header()
	w.status, w.length = status, -1
	if length, err := strconv.ParseInt(header.Get("Content-Length"), 10, 64); err == nil {
		w.length = length
	}
	if status == statusClientClosed && w.handlerCtx.Err() != nil {
		// This cancellation was the server's, and says nothing about the request.
		w.outcome.Refuse(string(ProblemInterrupted))
		header.Set(refusalHeader, string(ProblemInterrupted))
	}
	w.outcome.CheckPanic(status)
	w.noteRefusal(header)
	w.sayIfHandlerRan(header)
	if w.beforeHeader != nil {
		w.beforeHeader()
	}
}

// noteRefusal needs both the outcome and the response to speak of one. Middleware may have answered
// in place of an inner mode's refusal, and a handler may have copied the header from another service.
func (w *watcher) noteRefusal(header http.Header) {
	w.refusal = ProblemType(w.outcome.Facts().Refusal)
	if w.refusal == "" || header.Get(refusalHeader) != string(w.refusal) {
		w.refusal = ""
		header.Del(refusalHeader)
	}
}

// sayIfHandlerRan keeps a client from resending a failure that may have had its effect.
func (w *watcher) sayIfHandlerRan(header http.Header) {
	facts := w.outcome.Facts()
	hasRun := w.refusal == "" || w.refusal == ProblemInterrupted
	isKept := w.isSureToKeep != nil && w.isSureToKeep(w.status) && w.refusal == "" && !facts.Discarded && !facts.Failed
	switch {
	case !hasRun || !w.showsFailure() || isKept:
		header.Del(ran.Header) // which an inner mode or another service may have set
	case facts.Resumable:
		header.Set(ran.Header, ran.Resumable)
	default:
		header.Set(ran.Header, ran.Once)
	}
}

// showsFailure reports whether the request is known not to have succeeded when its status is decided.
func (w *watcher) showsFailure() bool {
	return w.status >= http.StatusBadRequest || w.refusal != "" || w.outcome.Facts().Discarded
}

// missesLength reports whether the body differs in size from what was announced. To a client,
// that looks like a broken connection. HTTP/1.1 refuses a write that is too long, but HTTP/2 may send it.
func (w *watcher) missesLength() bool {
	return w.length >= 0 && w.size != w.length && w.status != http.StatusNoContent && w.status != http.StatusNotModified
}

func (w *watcher) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.commit(status)
	}
	w.client.WriteHeader(status)
}

func (w *watcher) Write(p []byte) (int, error) {
	w.commit(http.StatusOK)
	if w.size == 0 {
		w.outcome.CheckTimeout(w.status)
	}
	n, err := w.client.Write(p)
	if isHandlersFault(err) {
		return n, err
	}
	w.size += int64(len(p))
	if w.keepBody {
		w.body = append(w.body, p[:min(len(p), dedup.MaxResult+1-len(w.body))]...)
	}
	if err := w.hideHangUp(err); err != nil {
		return n, err
	}
	return len(p), nil
}

func (w *watcher) watchFlush(flush httpsnoop.FlushFunc) httpsnoop.FlushFunc {
	return func() {
		// An outer writer's Flush may do nothing, and cannot say so. The status is
		// written here, so that the client gets the one that is noted in either case.
		if w.status == 0 {
			w.WriteHeader(http.StatusOK)
		}
		w.flushedEmpty = w.flushedEmpty || w.size == 0
		flush()
	}
}

func (w *watcher) watchFlushError(flush httpsnoop.FlushErrorFunc) httpsnoop.FlushErrorFunc {
	return func() error {
		before := w.status
		w.commit(http.StatusOK)
		err := flush()
		if errors.Is(err, http.ErrNotSupported) {
			w.status = before // nothing was sent, so the handler can still choose its status
			return err
		}
		w.flushedEmpty = w.flushedEmpty || w.size == 0
		return w.hideHangUp(err)
	}
}

func (w *watcher) watchHijack(hijack httpsnoop.HijackFunc) httpsnoop.HijackFunc {
	return func() (net.Conn, *bufio.ReadWriter, error) {
		conn, buffers, err := hijack()
		if err == nil {
			w.status = http.StatusSwitchingProtocols
		}
		return conn, buffers, err
	}
}

// hideHangUp lets the handler finish a response that is small enough to keep.
func (w *watcher) hideHangUp(err error) error {
	if err == nil || isHandlersFault(err) {
		return err
	}
	if w.size <= dedup.MaxResult {
		return nil
	}
	w.toldOfHangUp = true
	return err
}

func isHandlersFault(err error) bool {
	return errors.Is(err, http.ErrBodyNotAllowed) || errors.Is(err, http.ErrContentLength) ||
		errors.Is(err, http.ErrHijacked) || errors.Is(err, http.ErrNotSupported)
}
