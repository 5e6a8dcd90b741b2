package dedupconnect_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/dedup/dedup/internal/testnet"
	"github.com/dedup/dedup/middleware/dedupconnect"
)

// retrying gives the shop's client our interceptor, and counts its tries. afterTry may be nil.
func (s *shop) retrying(afterTry func(error), opts ...dedupconnect.ClientOption) *atomic.Int64 {
	var tries atomic.Int64
	count := around(func(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
		tries.Add(1)
		resp, err := next(ctx, req)
		if afterTry != nil {
			afterTry(err)
		}
		return resp, err
	})
	s.clientOptions = append(s.clientOptions, connect.WithInterceptors(dedupconnect.NewClientInterceptor(opts...), count))
	return &tries
}

func TestTheClientResendsAFailureOnlyIfItIsResumable(t *testing.T) {
	for want, opts := range map[string][]dedupconnect.Option{"unavailable 1": nil, "run 2 2": {dedupconnect.Resumable()}} {
		onEachWire(t, func(s *shop) {
			s.work = func(context.Context, *response) error {
				if s.runs.Load() == 1 {
					return failure(connect.CodeUnavailable)
				}
				return nil
			}
			tries := s.retrying(nil)
			s.start(opts...)
			s.want(fmt.Sprint(s.call(order()), " ", tries.Load()), want)
		})
	}
}

func TestTheClientKeepsTheCallersKeyAndRetriesNoReplay(t *testing.T) {
	onEachWire(t, func(s *shop) {
		s.work = func(context.Context, *response) error { return failure(connect.CodeUnavailable) }
		tries := s.retrying(nil)
		s.start(dedupconnect.FinalCodes(connect.CodeUnavailable))
		req := keyed("k")
		s.want(s.call(req), "unavailable")
		s.want(s.call(req), "unavailable again")
		ctx, info := connect.NewClientContext(s.Context())
		info.RequestHeader().Set("Idempotency-Key", "k")
		s.want(inWords(s.client(place).CallUnary(ctx, order())), "unavailable again")
		s.want(fmt.Sprint(tries.Load()), "3")
	})
}

func TestTheClientWaitsForACallInFlight(t *testing.T) {
	onEachWire(t, func(s *shop) {
		began, release := s.hold()
		s.retrying(func(error) { release() })
		s.start(dedupconnect.RetryAfter(time.Millisecond))
		var first sync.WaitGroup
		first.Go(func() { s.want(s.call(keyed("k")), "run 1") })
		<-began
		s.want(s.call(keyed("k")), "run 1 again")
		first.Wait()
	})
}

func TestTheClientGetsTheResponseOfACallThatATimeoutHandlerGaveUp(t *testing.T) {
	onEachWire(t, func(s *shop) {
		_, release := s.hold()
		s.retrying(func(error) { release() })
		once := dedupconnect.NewInterceptor(s.guard, user, dedupconnect.RetryAfter(time.Millisecond))
		s.listen(http.TimeoutHandler(connect.NewUnaryHandler(place, s.handle, connect.WithInterceptors(once)), 200*time.Millisecond, ""))
		s.want(strings.TrimSuffix(s.call(order()), " again"), "run 1")
	})
}

func TestWhichAnswersOfAProxyTheClientRetries(t *testing.T) {
	for status, want := range map[int]string{http.StatusBadGateway: "run 1", http.StatusNotFound: "unimplemented", http.StatusConflict: "unknown"} {
		onEachWire(t, func(s *shop) {
			handler := connect.NewUnaryHandler(place, s.handle)
			var keys sync.Map
			s.listen(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if _, isRetry := keys.Swap(r.Header.Get("Idempotency-Key"), true); isRetry {
					handler.ServeHTTP(w, r)
				} else {
					http.Error(w, "no", status)
				}
			}))
			s.retrying(nil)
			s.want(s.call(order()), want)
		})
	}
}

func TestWhatNoRetryWouldMendIsTriedOnce(t *testing.T) {
	for name, spoil := range map[string]func(*shop){
		"an untrusted certificate": func(s *shop) {
			server := httptest.NewUnstartedServer(nil)
			server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
			server.StartTLS()
			s.Cleanup(server.Close)
			s.url, s.http = server.URL, &http.Client{Transport: &http.Transport{}}
		},
		"a wrong scheme":            func(s *shop) { s.url = strings.Replace(s.url, "http", "htp", 1) },
		"a response over the limit": func(s *shop) { s.clientOptions = append(s.clientOptions, connect.WithReadMaxBytes(1)) },
		"the client's timeout":      func(s *shop) { s.http.Timeout = time.Nanosecond },
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t)
			s.start()
			spoil(s)
			tries := s.retrying(nil, dedupconnect.RetryFor(5*time.Second))
			if err := s.errorOf(order()); tries.Load() != 1 {
				t.Errorf("%d tries ended with %v", tries.Load(), err)
			}
		})
	}
}

func TestTheClientRetriesAServerThatIsDownUntilItsContextEnds(t *testing.T) {
	s := newShop(t)
	s.url, s.http = "http://"+testnet.DeadAddr(t), &http.Client{Transport: &http.Transport{}}
	ctx, stop := context.WithCancel(t.Context())
	failures := 0
	s.retrying(func(error) {
		failures++
		if failures == 2 {
			time.AfterFunc(time.Millisecond, stop) // most likely in the pause
		}
	})
	_, err := s.client(place).CallUnary(ctx, order())
	if ctx.Err() == nil || (connect.CodeOf(err) != connect.CodeCanceled && connect.CodeOf(err) != connect.CodeUnavailable) {
		t.Errorf("after %d failures, the call got %v", failures, err)
	}
}

func TestTheClientLeavesACallWithoutSideEffectsAlone(t *testing.T) {
	s := newShop(t)
	s.work = func(ctx context.Context, resp *response) error {
		info, _ := connect.CallInfoForHandlerContext(ctx)
		resp.Msg.Value = fmt.Sprint(len(info.RequestHeader()["Idempotency-Key"]), " keys")
		return nil
	}
	s.retrying(nil)
	s.start(dedupconnect.OptionalKey())
	s.want(s.callTo(place, order()), "1 keys")
	s.want(s.callTo(look, order()), "0 keys")
	s.clientOptions = append(s.clientOptions, connect.WithIdempotency(connect.IdempotencyNoSideEffects))
	s.want(s.callTo(place, order()), "0 keys")
}

// net/http may still read the headers of a call that has returned. The race detector would see a write to them.
func TestCallsThatAreCancelledOnTheirWayOut(t *testing.T) {
	s := newShop(t)
	s.retrying(nil)
	s.start()
	s.want(s.call(order()), "run 1")
	client := s.client(place)
	for i := range 300 {
		ctx, stop := context.WithTimeout(t.Context(), time.Duration(i)*2*time.Microsecond)
		req := order()
		_, _ = client.CallUnary(ctx, req)
		stop()
		s.want(req.Header().Get("Idempotency-Key"), "")
	}
}

func TestCallsThroughCutConnections(t *testing.T) {
	const callers, callsEach = 20, 10
	onEachWire(t, func(s *shop) {
		// Connect hides the cause of a refusal whose body is cut, so duplicates wait in the server.
		s.start(dedupconnect.Wait(time.Minute))
		proxy := testnet.NewProxy(s, strings.TrimPrefix(s.url, "http://"))
		cuts := proxy.CutAtRandom(rand.New(rand.NewPCG(1, 2)), 0.04)
		var all sync.WaitGroup
		var answers sync.Map
		for range callers {
			caller := &shop{T: s.T, wire: s.wire, url: "http://" + proxy.Addr, http: &http.Client{Transport: s.http.Transport.(*http.Transport).Clone()}}
			caller.retrying(nil)
			all.Go(func() {
				defer caller.http.CloseIdleConnections()
				for range callsEach {
					resp, err := caller.client(place).CallUnary(s.Context(), order())
					if err != nil {
						s.Error(err)
					} else if _, isAnothers := answers.Swap(resp.Msg.GetValue(), true); isAnothers {
						s.Errorf("two calls got %v", resp.Msg)
					}
				}
			})
		}
		all.Wait()
		if s.runs.Load() != callers*callsEach || cuts.Load() < 5 {
			s.Errorf("%d runs, with %d cuts", s.runs.Load(), cuts.Load())
		}
	})
}
