package deduphttp

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"

	"github.com/felixge/httpsnoop"

	"github.com/dedup/dedup"
)

// statusGaveUp is for a handler that was cancelled and did not answer. It counts as
// a 5xx, and is beyond what a handler can send.
const statusGaveUp = 1000

// A watcher passes a response on to the client as it is written, and takes notes.
type watcher struct {
	client       http.ResponseWriter
	beforeHeader func(status int) // may be nil
	keepBody     bool

	status int // 0 until it is decided, and 101 after a Hijack
	size   int
	body   []byte // at most one byte over MaxResult

	refused      bool // by one of these middlewares, further in
	flushedEmpty bool // so net/http did not guess a Content-Type
	toldOfHangUp bool
}

// wrap returns a writer with the same optional methods as the client's.
func (w *watcher) wrap() http.ResponseWriter {
	return httpsnoop.Wrap(w.client, httpsnoop.Hooks{
		WriteHeader: func(writeHeader httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
			return func(status int) {
				if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
					w.commit(status)
				}
				writeHeader(status)
			}
		},
		Write: func(httpsnoop.WriteFunc) httpsnoop.WriteFunc { return w.Write },
		ReadFrom: func(httpsnoop.ReadFromFunc) httpsnoop.ReadFromFunc {
			return func(src io.Reader) (int64, error) { return io.Copy(w, src) }
		},
		Flush: func(flush httpsnoop.FlushFunc) httpsnoop.FlushFunc {
			return func() {
				w.beforeFlush()
				flush()
			}
		},
		FlushError: func(flush httpsnoop.FlushErrorFunc) httpsnoop.FlushErrorFunc {
			return func() error {
				w.beforeFlush()
				return w.hideHangUp(flush())
			}
		},
		Hijack: func(hijack httpsnoop.HijackFunc) httpsnoop.HijackFunc {
			return func() (net.Conn, *bufio.ReadWriter, error) {
				conn, buffers, err := hijack()
				if err == nil {
					w.status = http.StatusSwitchingProtocols
				}
				return conn, buffers, err
			}
		},
	})
}

// commit comes before the client's WriteHeader, in which outer middleware adds its own headers.
func (w *watcher) commit(status int) {
	if w.status != 0 {
		return
	}
	refusal := ProblemType(w.client.Header().Get(refusalHeader))
	w.status, w.refused = status, refusal != "" && refusal != ProblemInterrupted
	if w.beforeHeader != nil {
		w.beforeHeader(status)
	}
}

func (w *watcher) beforeFlush() {
	w.commit(http.StatusOK)
	w.flushedEmpty = w.flushedEmpty || w.size == 0
}

func (w *watcher) Write(p []byte) (int, error) {
	w.commit(http.StatusOK)
	n, err := w.client.Write(p)
	if isHandlersFault(err) {
		return n, err
	}
	w.size += len(p)
	if w.keepBody {
		w.body = append(w.body, p[:min(len(p), dedup.MaxResult+1-len(w.body))]...)
	}
	if err := w.hideHangUp(err); err != nil {
		return n, err
	}
	return len(p), nil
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
