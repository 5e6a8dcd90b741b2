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
	"pgregory.net/rapid"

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

func isRefusedForItsMap(err error) bool {
	return connect.IsWireError(err) && connect.CodeOf(err) == connect.CodeUnimplemented && strings.Contains(err.Error(), "dedupconnect.NewInterceptor")
}

func TestABinaryMessageWithAMapIsRefusedAtOnce(t *testing.T) {
	for name, protect := range comparingModes {
		for encoding, opts := range map[string][]connect.ClientOption{"plain": nil, "gzip": {connect.WithSendGzip()}} {
			s := newSite(t, protect)
			refused, mismatched := 0, 0
			for i := range 100 {
				if isRefusedForItsMap(s.call(fmt.Sprint(i), withMap, opts...)) {
					refused++
				}
				if strings.Contains(fmt.Sprint(s.call(fmt.Sprint(i), withMap, opts...)), "422") {
					mismatched++
				}
			}
			if refused != 100 || s.runs.Load() != 0 {
				t.Errorf("%s, %s: of 100 calls %d were refused at once, and %d retries got a 422, with %d runs", name, encoding, refused, mismatched, s.runs.Load())
			}
		}
	}
}

func TestWhatHasOneEncodingRunsOnce(t *testing.T) {
	for name, protect := range comparingModes {
		s := newSite(t, protect)
		for i, c := range []struct {
			content any
			opts    []connect.ClientOption
		}{
			{withMap, []connect.ClientOption{connect.WithProtoJSON()}},
			{[]any{"tea", "milk", 3}, nil},
			{[]any{"tea", "milk", 3}, []connect.ClientOption{connect.WithSendGzip()}},
			{map[string]any{"tea": 1}, nil},
		} {
			must(t, s.call(fmt.Sprint(i), c.content, c.opts...))
			for range 20 {
				err := s.call(fmt.Sprint(i), c.content, c.opts...)
				isLockedOut := name == "Lock" && strings.Contains(fmt.Sprint(err), "409")
				if err != nil && !isLockedOut {
					t.Errorf("%s: the retry of %v got %v", name, c.content, err)
				}
			}
			if s.runs.Load() != int64(i+1) {
				t.Errorf("%s: %d runs after %v", name, s.runs.Load(), c.content)
			}
		}
	}
}

func TestAnyMessageIsReplayedOrRefusedAtOnce(t *testing.T) {
	s := newSite(t, idempotency)
	var value func(depth int) *rapid.Generator[any]
	value = func(depth int) *rapid.Generator[any] {
		text := rapid.StringMatching(`[a-z]{0,3}`)
		if depth == 0 {
			return rapid.OneOf(text.AsAny(), rapid.Bool().AsAny(), rapid.Int32().AsAny())
		}
		inner := value(depth - 1)
		return rapid.OneOf(inner, rapid.SliceOfN(inner, 0, 3).AsAny(), rapid.MapOfN(text, inner, 0, 3).AsAny())
	}
	calls := 0
	rapid.Check(t, func(t *rapid.T) {
		content := value(3).Draw(t, "content")
		calls++
		for range 3 {
			if err := s.call(fmt.Sprint(calls), content); (hasLargeMap(content) && !isRefusedForItsMap(err)) || (!hasLargeMap(content) && err != nil) {
				t.Fatalf("the call got %v", err)
			}
		}
	})
}

func hasLargeMap(content any) (has bool) {
	switch content := content.(type) {
	case map[string]any:
		for _, inner := range content {
			has = len(content) > 1 || hasLargeMap(inner)
		}
	case []any:
		for _, inner := range content {
			has = has || hasLargeMap(inner)
		}
	}
	return has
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
