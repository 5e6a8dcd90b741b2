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

// A watcher stands between a handler and its client. It passes the response on as it is written, notes its status and body,
// adds the mode's own headers, and hides from the handler that the client has hung up.
type watcher struct {
	// The mode sets these. Both functions may be nil.
	client       http.ResponseWriter
	beforeHeader func()                // called once the status is decided, while the headers can still change
	isSureToKeep func(status int) bool // whether a retry after such a response will run nothing
	keepBody     bool

	// route.serve sets these.
	handlerCtx context.Context
	outcome    *outcome.Outcome

	committed bool  // the headers are final
	status    int   // 101 after a Hijack, and 0 if the handler has given none
	length    int64 // the Content-Length that went out with the status, or -1
	size      int64
	body      []byte // at most one byte over MaxResult

	refusal      ProblemType // empty unless the response is a refusal by this mode or an inner one
	flushedEmpty bool        // the headers were flushed before any body, so net/http did not guess a Content-Type
	toldOfHangUp bool        // the handler has got a write error, since its response is too large to keep

	// These are set once the handler is over.
	ending     outcome.Ending
	isBodyLost bool
}

// commit notes the status, unless there is one already. It must come before the client's WriteHeader,
// in which outer middleware adds its own headers.
func (w *watcher) commit(status int) {
	if w.committed {
		return
	}
	header := w.client.Header()
	w.status = status
	w.length = announcedLength(header)
	if status == statusClientClosed && w.handlerCtx.Err() != nil {
		// The client cannot cancel the handler. So the server has, and this status is no answer to the request.
		markRefusal(w.outcome, header, ProblemInterrupted)
	}
	w.outcome.CheckPanic(status)
	w.commitHeader()
}

// commitHeader makes the mode's last changes to the headers.
func (w *watcher) commitHeader() {
	w.committed = true
	header := w.client.Header()
	w.noteRefusal(header)
	w.sayIfHandlerRan(header)
	if w.beforeHeader != nil {
		w.beforeHeader()
	}
}

// noteRefusal finds out whether the response is a refusal. Only the outcome can say that there was one: the header by itself
// may be a copy of another service's, and is then removed.
//
// But middleware between two modes may drop the inner one's refusal and answer in its place, or buffer the refusal and send it
// with another status. The header travels with the response, so it is the one thing that tells those two apart.
func (w *watcher) noteRefusal(header http.Header) {
	reported := w.outcome.Facts().Refusal
	if reported != "" && header.Get(refusalHeader) == reported {
		w.refusal = ProblemType(reported)
		return
	}
	w.refusal = ""
	header.Del(refusalHeader)
}

// sayIfHandlerRan sets the header that keeps a client from resending a failure which may have had its effect.
func (w *watcher) sayIfHandlerRan(header http.Header) {
	facts := w.outcome.Facts()
	hasRun := w.refusal == "" || w.refusal == ProblemInterrupted
	isAnswer := w.status != 0 && w.refusal == "" && !facts.Discarded && !facts.Failed
	isKept := isAnswer && w.isSureToKeep != nil && w.isSureToKeep(w.status)
	switch {
	case !hasRun || !w.showsFailure() || isKept:
		header.Del(ran.Header) // which an inner mode or another service may have set
	case facts.Resumable:
		header.Set(ran.Header, ran.Resumable)
	default:
		header.Set(ran.Header, ran.Once)
	}
}

// showsFailure reports whether the request is known not to have succeeded, at the time when the headers become final.
func (w *watcher) showsFailure() bool {
	return w.status == 0 || w.status >= http.StatusBadRequest || w.refusal != "" || w.outcome.Facts().Discarded
}

// announcedLength returns the Content-Length, or -1.
func announcedLength(header http.Header) int64 {
	length, err := strconv.ParseInt(header.Get("Content-Length"), 10, 64)
	if err != nil {
		return -1
	}
	return length
}

// missesLength reports whether a body differs in size from what was announced. To a client,
// that looks like a broken connection. HTTP/1.1 refuses a write that is too long, but HTTP/2 may send it.
func missesLength(status int, announced, size int64) bool {
	return announced >= 0 && size != announced && status != http.StatusNoContent && status != http.StatusNotModified
}

// isInterim reports whether another status follows this one.
func isInterim(status int) bool {
	return status < http.StatusOK && status != http.StatusSwitchingProtocols
}

func (w *watcher) WriteHeader(status int) {
	if !isInterim(status) {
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
		room := dedup.MaxResult + 1 - len(w.body)
		w.body = append(w.body, p[:min(len(p), room)]...)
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
		if !w.committed {
			w.WriteHeader(http.StatusOK)
		}
		w.flushedEmpty = w.flushedEmpty || w.size == 0
		flush()
	}
}

func (w *watcher) watchFlushError(flush httpsnoop.FlushErrorFunc) httpsnoop.FlushErrorFunc {
	return func() error {
		wasCommitted := w.committed
		w.commit(http.StatusOK)
		err := flush()
		if errors.Is(err, http.ErrNotSupported) {
			if !wasCommitted {
				// Nothing was sent, so the handler can still choose its status.
				w.committed = false
				w.status = 0
			}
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
			w.committed = true
			w.status = http.StatusSwitchingProtocols
		}
		return conn, buffers, err
	}
}

// hideHangUp drops the error of a client that has gone, so that the handler finishes a response which the retry can get.
// Once the response is too large to keep, there is no point in that.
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

// isHandlersFault tells a misuse of the writer from a broken connection.
func isHandlersFault(err error) bool {
	return errors.Is(err, http.ErrBodyNotAllowed) || errors.Is(err, http.ErrContentLength) ||
		errors.Is(err, http.ErrHijacked) || errors.Is(err, http.ErrNotSupported)
}
