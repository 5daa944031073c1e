// CHECK-LABEL: @rms_norm
// CHECK: %[[HEADS:.*]] = torch.aten.permute %arg0
// CHECK: "anychip.normed_rotary"(%[[HEADS]], %arg2, %arg3, %arg1) {epsilon = 5.000000e-01
!x = !torch.vtensor<[1,3,2,4],f32>
!t = !torch.vtensor<[1,2,3,4],f32>
!w = !torch.vtensor<[4],f32>
func.func @rms_norm(%x: !x, %gain: !w, %cos: !t, %sin: !t) -> !t {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %n = torch.operator "anychip.norm"(%x, %gain, %none) {centered = false, epsilon = 0.5} : (!x, !w, !torch.none) -> !x
  %order = torch.prim.ListConstruct %0, %2, %1, %3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %heads = torch.aten.permute %n, %order : !x, !torch.list<int> -> !t
  %r = torch.operator "anychip.rotary"(%heads, %cos, %sin) : (!t, !t, !t) -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: @layer_norm
// CHECK: "anychip.norm"
// CHECK: "anychip.rotary"
!x = !torch.vtensor<[1,3,2,4],f32>
!t = !torch.vtensor<[1,2,3,4],f32>
!w = !torch.vtensor<[4],f32>
func.func @layer_norm(%x: !x, %gain: !w, %cos: !t, %sin: !t) -> !t {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %n = torch.operator "anychip.norm"(%x, %gain, %none) {centered = true, epsilon = 0.5} : (!x, !w, !torch.none) -> !x
  %order = torch.prim.ListConstruct %0, %2, %1, %3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %heads = torch.aten.permute %n, %order : !x, !torch.list<int> -> !t
  %r = torch.operator "anychip.rotary"(%heads, %cos, %sin) : (!t, !t, !t) -> !t
  return %r : !t
}
