// CHECK-LABEL: @halves_swapped
// CHECK-NEXT: "anychip.rotary"(%arg0, %arg1, %arg2)
!t = !torch.vtensor<[1,2,3,4],f32>
!h = !torch.vtensor<[1,2,3,2],f32>
func.func @halves_swapped(%x: !t, %cos: !t, %sin: !t) -> !t {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %4 = torch.constant.int 4
  %first = torch.aten.slice.Tensor %x, %3, %0, %2, %1 : !t, !torch.int, !torch.int, !torch.int, !torch.int -> !h
  %second = torch.aten.slice.Tensor %x, %3, %2, %4, %1 : !t, !torch.int, !torch.int, !torch.int, !torch.int -> !h
  %negated = torch.aten.neg %second : !h -> !h
  %halves = torch.prim.ListConstruct %negated, %first : (!h, !h) -> !torch.list<vtensor>
  %turned = torch.aten.cat %halves, %3 : !torch.list<vtensor>, !torch.int -> !t
  %a = torch.aten.mul.Tensor %cos, %x : !t, !t -> !t
  %b = torch.aten.mul.Tensor %turned, %sin : !t, !t -> !t
  %r = torch.aten.add.Tensor %a, %b, %1 : !t, !t, !torch.int -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @halves_in_place
// CHECK: torch.aten.add.Tensor
!t = !torch.vtensor<[1,2,3,4],f32>
!h = !torch.vtensor<[1,2,3,2],f32>
func.func @halves_in_place(%x: !t, %cos: !t, %sin: !t) -> !t {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %4 = torch.constant.int 4
  %first = torch.aten.slice.Tensor %x, %3, %0, %2, %1 : !t, !torch.int, !torch.int, !torch.int, !torch.int -> !h
  %second = torch.aten.slice.Tensor %x, %3, %2, %4, %1 : !t, !torch.int, !torch.int, !torch.int, !torch.int -> !h
  %negated = torch.aten.neg %first : !h -> !h
  %halves = torch.prim.ListConstruct %negated, %second : (!h, !h) -> !torch.list<vtensor>
  %turned = torch.aten.cat %halves, %3 : !torch.list<vtensor>, !torch.int -> !t
  %a = torch.aten.mul.Tensor %cos, %x : !t, !t -> !t
  %b = torch.aten.mul.Tensor %turned, %sin : !t, !t -> !t
  %r = torch.aten.add.Tensor %a, %b, %1 : !t, !t, !torch.int -> !t
  return %r : !t
}
