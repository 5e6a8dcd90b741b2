package dedupconnect_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"connectrpc.com/connect"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/dedupconnect"
)

// exchange returns the headers and the trailers of a call in words.
func (s *shop) exchange(req *request) string {
	ctx, info := connect.NewClientContext(s.Context())
	_, _ = s.client(place).CallUnary(ctx, req)
	header, trailer := info.ResponseHeader().Clone(), info.ResponseTrailer().Clone()
	for _, advice := range []string{"Dedup-Ran", "Grpc-Retry-Pushback-Ms"} { // only a first call has these
		header.Del(advice)
		trailer.Del(advice)
	}
	return own(header) + " " + own(trailer)
}

// setEverywhere returns a handler's work that calls set on each place for metadata, and then fails with code unless that is 0.
func setEverywhere(code connect.Code, set func(place string, header http.Header)) func(context.Context, *response) error {
	return func(ctx context.Context, resp *response) error {
		info, _ := connect.CallInfoForHandlerContext(ctx)
		set("info header", info.ResponseHeader())
		set("info trailer", info.ResponseTrailer())
		if code == 0 {
			set("header", resp.Header())
			set("trailer", resp.Trailer())
			return nil
		}
		err := failure(code)
		set("meta", err.Meta())
		return err
	}
}

func TestAReplayHasTheHandlersMetadataWhereTheFirstCallHadIt(t *testing.T) {
	for code, places := range map[connect.Code]int{0: 4, connect.CodeNotFound: 3} {
		onEachWire(t, func(s *shop) {
			s.work = setEverywhere(code, func(place string, header http.Header) {
				header.Add("X-Place", place)
				header.Add("X-Data-Bin", connect.EncodeBinaryHeader([]byte("\x00\xff")))
				header.Add("Set-Cookie", "c=1")
			})
			s.outer = []connect.HandlerOption{connect.WithInterceptors(around(func(ctx context.Context, req connect.AnyRequest, next connect.UnaryFunc) (connect.AnyResponse, error) {
				info, _ := connect.CallInfoForHandlerContext(ctx)
				info.ResponseHeader().Add("X-Place", "outer "+req.Header().Get("Try"))
				info.ResponseTrailer().Add("X-Outer", "outer "+req.Header().Get("Try"))
				return next(ctx, req)
			}))}
			s.start(dedupconnect.FinalCodes(connect.CodeNotFound))
			first := s.exchange(keyed("k", "Try", "1"))
			s.want(fmt.Sprint(strings.Count(first, "c=1"), strings.Count(first, "AP8")), fmt.Sprint(places, places))
			s.want(s.exchange(keyed("k", "Try", "2")), strings.ReplaceAll(first, "outer 1", "outer 2"))
			s.want(fmt.Sprint(s.runs.Load()), "1")
		})
	}
}

// The client of dedupgrpc looks only there, and would retry a replayed Unavailable without it.
func TestInGRPCAReplayedErrorIsAlsoMarkedInTheTrailer(t *testing.T) {
	s := newShop(t)
	s.clientOptions = []connect.ClientOption{connect.WithGRPC()}
	s.work = func(context.Context, *response) error { return failure(connect.CodeUnavailable) }
	s.start(dedupconnect.FinalCodes(connect.CodeUnavailable))
	s.want(s.call(keyed("k")), "unavailable")
	ctx, info := connect.NewClientContext(s.Context())
	s.want(inWords(s.client(place).CallUnary(ctx, keyed("k"))), "unavailable again")
	s.want(info.ResponseTrailer().Get("Idempotent-Replayed"), "true")
}

func TestEveryoneGetsNoCookies(t *testing.T) {
	for _, code := range []connect.Code{0, connect.CodeNotFound} {
		onEachWire(t, func(s *shop) {
			s.work = setEverywhere(code, func(_ string, header http.Header) {
				header.Add("Set-Cookie", "secret")
				header.Add("X-Other", "public")
			})
			s.startWith(dedupconnect.NewInterceptor(s.guard, dedupconnect.Everyone, dedupconnect.FinalCodes(connect.CodeNotFound)))
			first, retried := s.exchange(keyed("k")), s.exchange(keyed("k"))
			if !strings.Contains(first, "secret") || strings.Contains(retried, "secret") || strings.Count(retried, "public") != strings.Count(first, "public") {
				s.Errorf("the calls got %q and %q", first, retried)
			}
		})
	}
}

// A handler that copies the metadata of another service would otherwise invite a retry, or pass for a replay.
func TestAHandlerCannotSpeakForTheInterceptor(t *testing.T) {
	for code, want := range map[connect.Code]string{0: "run 1", connect.CodeNotFound: "not_found", connect.CodeUnavailable: "unavailable"} {
		onEachWire(t, func(s *shop) {
			s.work = setEverywhere(code, func(place string, header http.Header) {
				header.Set("Idempotent-Replayed", "true")
				header.Set("Dedup-Ran", "resumable")
				header.Set("Grpc-Retry-Pushback-Ms", "5")
				if place == "meta" {
					header.Set("X-Other", "kept")
				}
			})
			s.start(dedupconnect.FinalCodes(connect.CodeNotFound))
			if code == 0 {
				resp, err := s.client(place).CallUnary(s.Context(), keyed("k"))
				must(s, err)
				s.want(inWords(resp, nil)+" "+own(resp.Header())+" "+own(resp.Trailer()), want+" map[] map[]")
				return
			}
			err := s.errorOf(keyed("k"))
			s.want(inWords(nil, err)+" "+own(err.Meta()), want+" map[Dedup-Ran:[true] Grpc-Retry-Pushback-Ms:[-1] X-Other:[kept]]")
		})
	}
}

func TestTheMetadataOfAnotherServicesErrorStaysHidden(t *testing.T) {
	onEachWire(t, func(s *shop) {
		s.work = func(context.Context, *response) error {
			passedUp := connect.NewWireError(connect.CodeNotFound, nil)
			passedUp.Meta().Set("Set-Cookie", "secret")
			return dedup.Final("card", passedUp)
		}
		s.start()
		s.want(own(s.errorOf(keyed("k")).Meta()), forbidsRetry)
		s.want(own(s.errorOf(keyed("k")).Meta()), "map[]")
	})
}
