package dedupgrpc

import (
	"context"
	"maps"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/dedup/dedup/middleware/internal/rpc"
)

// A handlerStream stands between a handler and its client. It notes the metadata that the handler sets, for the replay.
// It also hides that the client has gone: the handler would return the error of a failed write after its effect,
// and that would free the key.
type handlerStream struct {
	grpc.ServerTransportStream
	client context.Context // ends when the client has gone

	mu         sync.Mutex
	noted      rpc.Noted
	headerSent bool
}

func (s *handlerStream) SetHeader(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.addHeader(md, s.ServerTransportStream.SetHeader)
}

func (s *handlerStream) SendHeader(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.addHeader(md, s.ServerTransportStream.SendHeader); err != nil {
		return err
	}
	s.headerSent = true
	return nil
}

// addHeader passes md on with write, and notes it for the replay. The caller holds mu.
func (s *handlerStream) addHeader(md metadata.MD, write func(metadata.MD) error) error {
	md = withoutReserved(md)
	err := write(md)
	if err != nil && s.client.Err() == nil {
		return err
	}
	if !s.headerSent { // a later header would not have reached the first client either
		s.noted.AddHeader(md)
	}
	return nil
}

func (s *handlerStream) SetTrailer(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.noted.AddPushback(md)
	md = withoutReserved(md)
	err := s.ServerTransportStream.SetTrailer(md)
	if err != nil && s.client.Err() == nil {
		return err
	}
	s.noted.AddTrailer(md)
	return nil
}

func withoutReserved(md metadata.MD) metadata.MD {
	md = maps.Clone(md)
	maps.DeleteFunc(md, func(name string, _ []string) bool { return rpc.IsReserved(name) })
	return md
}

// metadata returns what the handler has set so far.
func (s *handlerStream) metadata() rpc.Noted {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.noted
}
