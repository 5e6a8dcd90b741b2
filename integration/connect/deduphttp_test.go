package connect_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupconnect"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// A site is a handler of Connect behind a mode of deduphttp.
type site struct {
	server *httptest.Server
	runs   atomic.Int64
}

type mode func(*dedup.Guard) func(http.Handler) http.Handler

func callerOf(r *http.Request) string { return r.Header.Get("Idempotency-Key") }

func idempotency(g *dedup.Guard) func(http.Handler) http.Handler {
	return deduphttp.Idempotency(g, callerOf)
}

var comparingModes = map[string]mode{
	"Idempotency": idempotency,
	"Lock": func(g *dedup.Guard) func(http.Handler) http.Handler {
		return deduphttp.Lock(g, callerOf, "order", deduphttp.Window(time.Hour))
	},
}

func newSite(t *testing.T, protect mode) *site {
	s := &site{}
	handler := connect.NewUnaryHandlerSimple(procedure, func(context.Context, *structpb.Value) (*emptypb.Empty, error) {
		s.runs.Add(1)
		return &emptypb.Empty{}, nil
	})
	s.server = httptest.NewServer(protect(storetest.Open(t, "memory://"))(handler))
	t.Cleanup(s.server.Close)
	return s
}

func (s *site) call(key string, content any, opts ...connect.ClientOption) error {
	message, err := structpb.NewValue(content)
	if err != nil {
		return err
	}
	req := connect.NewRequest(message)
	req.Header().Set("Idempotency-Key", key)
	_, err = connect.NewClient[structpb.Value, emptypb.Empty](s.server.Client(), s.server.URL+procedure, opts...).CallUnary(context.Background(), req)
	return err
}

var withMap = map[string]any{"tea": 1, "milk": 2, "cups": 3, "spoons": 4}

func TestAnIdenticalRetryWithAMapRunsOnce(t *testing.T) {
	for name, protect := range comparingModes {
		for encoding, opts := range map[string][]connect.ClientOption{
			"binary": nil, "gzip": {connect.WithSendGzip()}, "JSON": {connect.WithProtoJSON()},
		} {
			s := newSite(t, protect)
			for i := range 100 {
				must(t, s.call(fmt.Sprint(i), withMap, opts...))
				err := s.call(fmt.Sprint(i), withMap, opts...)
				isLockedOut := name == "Lock" && strings.Contains(fmt.Sprint(err), "This request was sent a moment ago.")
				if err != nil && !isLockedOut {
					t.Errorf("%s, %s: the retry got %v", name, encoding, err)
				}
			}
			if s.runs.Load() != 100 {
				t.Errorf("%s, %s: 100 calls and their retries ran %d times", name, encoding, s.runs.Load())
			}
		}
	}
}

func TestAClientOfConnectCanReadARefusal(t *testing.T) {
	s := newSite(t, idempotency)
	must(t, s.call("k", []any{"tea", "milk"}))
	if err := s.call("k", []any{"milk", "tea"}); !strings.Contains(fmt.Sprint(err), "dedupconnect.NewInterceptor") {
		t.Errorf("another message got %v", err)
	}
	if err := s.call("", "tea"); connect.CodeOf(err) != connect.CodeUnauthenticated || !strings.Contains(err.Error(), "cannot tell who") {
		t.Errorf("a call without a caller got %v", err)
	}
}

// Transport knows only the header Dedup-Ran, and would resend a 503 that had it as a trailer.
func TestTransportDoesNotResendAFailureFromDedupconnect(t *testing.T) {
	var runs atomic.Int64
	once := dedupconnect.NewInterceptor(storetest.Open(t, "memory://"), dedupconnect.Everyone)
	server := httptest.NewServer(connect.NewUnaryHandlerSimple(procedure, func(context.Context, *structpb.Value) (*emptypb.Empty, error) {
		runs.Add(1)
		return nil, connect.NewError(connect.CodeUnavailable, errors.New("later"))
	}, connect.WithInterceptors(once)))
	defer server.Close()
	server.Client().Transport = deduphttp.Transport(server.Client().Transport, deduphttp.RetryFor(time.Second))
	s := &site{server: server}
	if err := s.call("k", withMap); connect.CodeOf(err) != connect.CodeUnavailable || runs.Load() != 1 {
		t.Errorf("after %d runs, the call got %v", runs.Load(), err)
	}
}
