package deduphttp

import (
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// unlessKeyless applies [OptionalKey]. A request without a key goes to next as if there were no middleware.
func (k *keyedRoute) unlessKeyless(protected, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if outcome.IsSafe(r.Method) {
			next.ServeHTTP(w, r)
			return
		}
		unread, isKeyless := k.lookForKey(r)
		defer removeUploads(unread, r)
		if isKeyless {
			k.observe(r, dedup.Event{Outcome: dedup.OutcomeKeyless})
			next.ServeHTTP(w, unread)
		} else {
			protected.ServeHTTP(w, unread)
		}
	})
}

// lookForKey reads only as much of the body as the user's function asks for, and returns a request whose body is unread.
func (k *keyedRoute) lookForKey(r *http.Request) (_ *http.Request, isKeyless bool) {
	ahead := &lookahead{body: r.Body, limit: k.maxBody}
	if r.Body == nil {
		ahead.body = http.NoBody
	}
	probe := r.WithContext(r.Context())
	probe.Body = io.NopCloser(ahead)
	cloneForms(probe)
	isMissing := k.mode.lacksKey(probe)
	removeUploads(probe, r)
	if len(ahead.read) == 0 && ahead.err == nil {
		return r, isMissing
	}

	// The key may stand in what could not be read. Such a request is left to the mode, which refuses it.
	isBroken := ahead.err != nil && (!errors.Is(ahead.err, io.EOF) || k.mode.isBodyTaken(r, ahead.read))
	restored := r.WithContext(r.Context())
	restored.Body = ahead.rewound()
	return restored, isMissing && !isBroken
}

// A lookahead remembers what is read of a body, up to a limit.
type lookahead struct {
	body  io.ReadCloser
	limit int64
	read  []byte
	err   error // at which reading has stopped, also io.EOF
}

func (l *lookahead) Read(p []byte) (n int, err error) {
	if l.err != nil {
		return 0, l.err
	}
	n, l.err = l.body.Read(p)
	l.read = append(l.read, p[:n]...)
	if int64(len(l.read)) > l.limit {
		l.err = &http.MaxBytesError{Limit: l.limit}
	}
	return n, l.err
}

// rewound returns the body from its start.
func (l *lookahead) rewound() io.ReadCloser {
	var rest io.Reader = l.body
	if l.err != nil {
		rest = l // which repeats the error
	}
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(l.read), rest), l.body}
}
