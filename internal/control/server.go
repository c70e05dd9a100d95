package control

import (
	"context"
	"errors"
	"fmt"
	"sync"
)

// serveControl runs a link's requests on node, one at a time, and closes node as soon as the link ends.
func serveControl(l *link, node Node) {
	requests := make(chan *frame, maxInFlight)
	var helpers sync.WaitGroup
	helpers.Go(func() {
		for request := range requests {
			l.send(execute(l.ctx, node, request))
		}
	})
	helpers.Go(func() {
		for event := range node.Events() {
			if event.Kind != Broken {
				l.send(&frame{Event: &event})
			}
		}
		l.end(errors.New("the node stopped"))
	})
	l.run(func(request *frame) error {
		select {
		case requests <- request:
			return nil
		default:
			return fmt.Errorf("more than %d requests at once", maxInFlight)
		}
	})
	close(requests)
	_ = node.Close() // Nobody is left to tell.
	helpers.Wait()
}

func execute(ctx context.Context, node Node, request *frame) *frame {
	reply := &frame{ID: request.ID}
	var err error
	switch request.Method {
	case "info":
		reply.Info, err = node.Info(ctx)
	case "fence":
		reply.Info, err = node.Fence(ctx, request.Epoch)
	case "attach":
		reply.Grants, err = node.Attach(ctx, request.Epoch, request.Workers)
	case "detach":
		err = node.Detach(ctx, request.Epoch)
	case "free":
		err = node.FreeRings(ctx, request.Epoch, request.Keep)
	case "zero":
		err = node.Zero(ctx, request.Epoch, request.Offset, request.Length)
	default:
		err = fmt.Errorf("unknown method %.32q", request.Method)
	}
	reply.Error = newRemoteError(err)
	return reply
}
